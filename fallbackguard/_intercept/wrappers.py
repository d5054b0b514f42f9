"""Wrappers that pass for torch's builtins: equal, hashable, picklable and scriptable like them."""

import ctypes
import importlib
import operator
from typing import Any, Callable, Dict

import torch
import wrapt

from .. import _compat

# Binds like a method, in C. On the class it gives the wrapper itself, which equals the original:
# a closure would not, and would break `func in HANDLED` in tensor subclasses.
as_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyInstanceMethod_New", ctypes.pythonapi)
)

# Builtins that pickle finds by name, and where they live under torch._C.
_homes: Dict[int, str] = {}


class _TorchC:
    def __reduce__(self) -> Any:
        return importlib.import_module, ("torch._C",)


def reduce_builtin(builtin: Any) -> Any:
    """Pickle checks that a builtin is what its name gives. While it is patched, it is not."""
    home = _homes.get(id(builtin))
    return (operator.attrgetter(home), (_TorchC(),)) if home else builtin.__reduce__()


class Patch(wrapt.FunctionWrapper):
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and hasattr(self.__wrapped__, "__get__")
        return as_method(self).__get__(instance, owner) if is_method else self

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        if hasattr(self.__wrapped__, "__get__"):
            return getattr, (torch.Tensor, self._self_attribute)
        reduced = reduce_builtin(self.__wrapped__)
        return (
            reduced
            if isinstance(reduced, tuple)
            else (operator.itemgetter(0), ([self.__wrapped__],))
        )


def patch(original: Any, call: Callable[..., Any], attribute: str, home: str = "") -> Patch:
    wrapper = Patch(original, call)
    wrapper._self_attribute = attribute
    if home:
        _homes[id(original)] = f"{home}.{attribute}"
    table = _compat.script_builtins()
    if id(original) in table:
        table[id(wrapper)] = table[id(original)]
    return wrapper
