"""Undoing a side effect of patching `Tensor.__getitem__`.

Setting it from Python also fills the type's `sq_item` slot, and deleting it does not empty the slot
again. C code then takes every tensor for a sequence, and `torch.tensor([loss_a, loss_b])` fails
with "len() of a 0-d tensor". Python has no API to write a slot, so we write the pointer, and only
after checking that it is the one that Python reports.
"""

import ctypes
from typing import Any

import torch

from .patches import Patches
from .wrappers import Patch

_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)
_PY_SQ_ITEM = 44
_WORD = ctypes.sizeof(ctypes.c_void_p)
_AS_SEQUENCE = object.__basicsize__ + 11 * _WORD
_SQ_ITEM = 3 * _WORD


def _defines_own(kind: Any) -> bool:
    own = (
        vars(base).get("__getitem__") for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]
    )
    return any(own) or not isinstance(kind.__getitem__, (Patch, type(object.__init__)))


def _empty_slot(kind: Any) -> None:
    filled = _get_slot(kind, _PY_SQ_ITEM)
    if filled and not _defines_own(kind):
        methods = ctypes.c_void_p.from_address(id(kind) + _AS_SEQUENCE).value or 0
        if id(kind) < methods < id(kind) + type(kind).__basicsize__:
            slot = ctypes.c_void_p.from_address(methods + _SQ_ITEM)
            if slot.value == filled:
                slot.value = None
    subclass: type
    for subclass in type.__subclasses__(kind):
        _empty_slot(subclass)


def keep_tensors_unlike_sequences(patches: Patches) -> None:
    if _get_slot(torch.Tensor, _PY_SQ_ITEM):  # This torch defines __getitem__ in Python itself.
        return

    def init_subclass(kind: type, **options: Any) -> None:
        super(torch.Tensor, kind).__init_subclass__(**options)  # type: ignore[arg-type]
        _empty_slot(kind)

    patches.attribute(torch.Tensor, "__init_subclass__", classmethod(init_subclass))
    patches.after_change = lambda: _empty_slot(torch.Tensor)
