"""Extensions as they load: their launches are watched, and their pybind11 functions are ops."""

import ctypes
import functools
import gc
import importlib.machinery
import os
import sys
import types
from typing import Any, Iterator, List, Optional, Tuple

from .._compat import cpython
from .._cuda.extension import Extension
from .._cuda.watch import watch
from .._kernels.registry import TWINS, recognise
from .._model.ops import BindingOp
from .._rescue import launches  # noqa: F401
from .._state.process import state
from .builtins import extension_builtins
from .patches import Attribute, patches


def _is_pybind11(value: Any) -> bool:
    """Only these are sure to catch a C++ exception. The first argument of each is a record."""
    if not isinstance(value, types.BuiltinFunctionType):
        return False
    record = type(value.__self__).__name__
    return record == "PyCapsule" or record.startswith("pybind11_detail_function_record")


def _functions(home: Any, prefix: str, seen: List[Any]) -> Iterator[Tuple[Any, str, Any]]:
    """Those of a module, of its submodules and of its classes, each with its name and its home."""
    seen.append(home)
    for name, value in list(vars(home).items()):
        if isinstance(value, (types.ModuleType, type)):
            owner = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            if f"{owner}.".startswith(prefix) and not any(value is each for each in seen):
                yield from _functions(value, prefix, seen)
        elif name == "__call__" or not name.startswith("__"):
            is_method = type(value).__name__ in ("instancemethod", "staticmethod")
            function = value.__func__ if is_method else value
            if _is_pybind11(function):
                yield function, name, home


def _adopt(module: Any, extension: Extension) -> None:
    found = list(_functions(module, f"{module.__name__}.", []))
    family = recognise({name: function.__doc__ or "" for function, name, _ in found})
    for function, name, home in found:
        qualified = f"{family or extension.package}::{name}"
        if family is None and qualified in TWINS:  # A fork under the same name may differ.
            qualified += "@unknown"
        fields = {"name": name, "can_rerun": qualified in TWINS}
        op = BindingOp(qualified, cpython.native(function), **fields)
        extension_builtins.add_op(function, name, home, op)


class Loading:
    """One of the patches."""

    def __init__(self) -> None:
        self._adopted: List[Extension] = []

    def switch(self, on: bool) -> None:
        watch.switch(on)

    def look(self, modules: Optional[List[Any]] = None) -> None:
        """`modules` are those that have just been made, if we saw their libraries being loaded."""
        with state.lock():
            known = len(watch.extensions) if modules is None else 0
            if watch.has_news():
                watch.search()
            waiting = [
                e for e in watch.extensions[known:] if e.is_module and e not in self._adopted
            ]
            by_path = {os.path.realpath(extension.path): extension for extension in waiting}
            if modules is None:  # One that was built on the fly is not always in `sys.modules`.
                modules = [*sys.modules.values(), *gc.get_objects()] if waiting else []
            for each in modules:
                path = vars(each).get("__file__") if type(each) is types.ModuleType else None
                extension = by_path.get(os.path.realpath(path)) if isinstance(path, str) else None
                if extension is not None:
                    _adopt(each, extension)
                    self._adopted.append(extension)


def _after_import(native: Any) -> Any:
    @functools.wraps(native)
    def exec_module(loader: Any, module: Any) -> None:
        native(loader, module)
        loading.look([module])

    return exec_module


def _after_dlopen(native: Any) -> Any:
    @functools.wraps(native)
    def init(library: Any, *args: Any, **kwargs: Any) -> None:
        native(library, *args, **kwargs)
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("fallbackguard."):
            loading.look([])

    return init


loading = Loading()
patches.find_extensions = loading.look
patches.attributes += [
    loading,
    Attribute(importlib.machinery.ExtensionFileLoader, "exec_module", _after_import),
    Attribute(ctypes.CDLL, "__init__", _after_dlopen),
]
