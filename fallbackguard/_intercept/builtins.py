"""torch's C functions and tensor methods: finding them, and sending their calls to us.

Python functions such as `F.interpolate` end in these, and are left alone.
"""

import functools
import re
import sys
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

import torch

from .._compat import cpython
from .._compat.dispatch import ops_are_builtins
from .._compat.script import script_builtins
from .._model.names import OPERATOR_METHODS, op_name
from .._model.ops import Function, Op, TorchOp, op_for
from .._state.log import warn
from .table import Handlers, table

# These launch nothing, and models call many of them very often.
_NO_KERNEL = re.compile(
    r"(size|dim|ndimension|numel|nelement|stride|storage_offset|element_size|data_ptr|get_device"
    r"|view|view_as|view_as_(real|complex)|real|imag|t_?|transpose_?|permute|(un)?squeeze_?|expand"
    r"|expand_as|detach_?|as_strided_?|as_subclass|select|narrow|unbind|split|split_with_sizes"
    r"|chunk|requires_grad_|retain_grad|resize_|resize_as_|set_|swap(axes|dims)_|new|numpy"
    r"|from_numpy|frombuffer|from_file|apply_|map2?_|record_stream|pin_memory|untyped_storage"
    r"|storage|has_names|rename_?|result_type|promote_types|can_cast|empty_.*|new_empty.*|range"
    r"|_?values|_?indices|_nnz|sparse_dim|dense_dim|_base|_parse_to|_neg_view|_coalesced_"
    r"|_?is_(?!coalesced).*|sym_.*|_sym_.*|_functional.*|_(to|from)_functional.*|_make_.*"
    r"|_(un)?pack_dual|_has_.*|_use_.*|_assert.*|_enable.*|_disable.*|_sync|_view_func.*"
    r"|_rev_view_func.*|_fix_weakref|_clear_.*|_nested_get.*|_(add|remove)_batch_dim|_dtensor.*)$"
)
_C: Any = torch._C
_TENSOR_BASE = getattr(_C, "TensorBase", None) or _C._TensorBase
_ITEM_METHODS = {name: vars(_TENSOR_BASE)[name] for name in ("__getitem__", "__setitem__")}


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclass: type
    for subclass in type.__subclasses__(kind):
        yield from _subclasses(subclass)


def _inherits(kind: type, method: str) -> bool:
    owner = next(base for base in kind.__mro__ if method in vars(base))
    return vars(owner)[method] is _ITEM_METHODS[method]


class InPlace:
    """Each builtin stays the same object, so it does not matter who stored it, or when."""

    def __init__(self) -> None:
        self._retyping = cpython.Retyping()
        self._item_methods: List[str] = []
        self._in_place: Optional[bool] = False  # None while that is changing.

    def add(self, builtin: Any, name: str, home: Any) -> None:
        self._retyping.add(builtin)
        if _ITEM_METHODS.get(name) is builtin:
            self._item_methods.append(name)
        if self._in_place is not False:
            cpython.write_all(self._retyping.retype[-1:])

    def switch(self, in_place: bool, handlers: Optional[Handlers]) -> None:
        if in_place != self._in_place:
            self._in_place = None
            # `x[i]` goes straight to C, unless its class's slot is told to look the method up.
            kinds = list(_subclasses(torch.Tensor)) if self._item_methods else []
            writes = list(self._retyping.retype if in_place else self._retyping.restore)
            for method in self._item_methods:
                native = cpython.item_slot(_TENSOR_BASE, method).value
                value = cpython.looking_up(method) if in_place else native
                slots = [cpython.item_slot(k, method) for k in kinds if _inherits(k, method)]
                writes += [(slot, "value", value) for slot in slots]
            cpython.write_all(writes)
            self._in_place = in_place
        self._retyping.send_to(handlers)

    @staticmethod
    def mend(kind: type) -> None:
        """Python takes a class that is made meanwhile for a sequence, which breaks indexing."""
        for method in _ITEM_METHODS:
            if _inherits(kind, method):
                cpython.item_slot(kind, method, as_sequence=True).value = 0


class ByName:
    """For an interpreter that `InPlace` does not fit. It misses `x[i]` and stored functions."""

    def __init__(self) -> None:
        self._sites: List[Tuple[Any, str, Any, Function]] = []
        self._handlers: Optional[Handlers] = None

    def add(self, builtin: Any, name: str, home: Any) -> None:
        if name == "__getitem__":
            message = "On this Python, indexing and stored torch functions are not guarded."
            warn("limited", message)

        @functools.wraps(builtin)
        def patch(*args: Any, **kwargs: Any) -> Any:
            handlers = self._handlers
            return (builtin if handlers is None else handlers[builtin])(*args, **kwargs)

        if id(builtin) in script_builtins():
            script_builtins()[id(patch)] = script_builtins()[id(builtin)]
        homes = [torch, torch.nn.functional, sys.modules.get("torch._VF"), torch.Tensor]
        if home is not _C._VariableFunctions and home is not _TENSOR_BASE:
            homes.append(home)
        for owner in homes:
            if getattr(owner, name, None) is builtin and name not in _ITEM_METHODS:
                self._sites.append((owner, name, builtin, patch))
                if self._handlers is not None:
                    setattr(owner, name, patch)

    def switch(self, in_place: bool, handlers: Optional[Handlers]) -> None:
        self._handlers, on = handlers, handlers is not None
        for owner, name, builtin, patch in self._sites:
            if getattr(owner, name) is (builtin if on else patch):
                setattr(owner, name, patch if on else builtin)

    @staticmethod
    def mend(kind: type) -> None:
        pass


def _torch_homes() -> List[Any]:
    names = ["_VariableFunctions", "_nn", "_linalg", "_special", "_sparse"]
    # In torch 1.7, a later `import torch.fft` would reject the new type of its functions.
    if not callable(getattr(torch, "fft", None)):
        names.append("_fft")
    return [_TENSOR_BASE] + [getattr(_C, name) for name in names if hasattr(_C, name)]


def _op_namespaces() -> List[Any]:
    found = list(vars(torch.ops).values()) if ops_are_builtins() else []
    return [value for value in found if isinstance(value, torch._ops._OpNamespace)]


class Builtins:
    def __init__(self, homes: Callable[[], List[Any]]) -> None:
        self._homes = homes
        self._searched: Dict[int, Dict[str, Any]] = {}  # By a home's id, what it held then.
        self._added: Dict[int, Any] = {}
        self._redirect: Any = None

    @property
    def redirect(self) -> Any:
        self._redirect = self._redirect or (InPlace if cpython.can_retype() else ByName)()
        return self._redirect

    def add(self, builtin: Any, name: str, home: Any) -> None:
        if id(builtin) in self._added or not isinstance(builtin, cpython.BUILTIN_TYPES):
            return
        fn = cpython.native(builtin)
        if isinstance(home, torch._ops._OpNamespace):
            op = op_for(f"{home.name}::{name}", fn)
        elif name in OPERATOR_METHODS or not (name.startswith("__") or _NO_KERNEL.match(name)):
            op = TorchOp(f"aten::{op_name(name)}", fn)
        else:
            op = None
        self.add_op(builtin, name, home, op)

    def add_op(self, builtin: Any, name: str, home: Any, op: Optional[Op]) -> None:
        if id(builtin) not in self._added and table.add(op, builtin):
            self.redirect.add(builtin, name, home)
        self._added[id(builtin)] = builtin

    def search(self) -> None:
        """Look again in each home that has changed, or whose search was cut short."""
        for home in self._homes():
            held = getattr(home, "__dict__", {})
            if self._searched.get(id(home)) != held:
                held = dict(held)
                for name in dir(home) if home is _C._VariableFunctions else held:
                    self.add(getattr(home, name, None), name, home)
                self._searched[id(home)] = held


torch_builtins = Builtins(_torch_homes)
extension_builtins = Builtins(_op_namespaces)
