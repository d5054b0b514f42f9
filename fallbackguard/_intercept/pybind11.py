"""Extensions as they load: their launches are watched, and their pybind11 functions are ops."""

import ctypes
import functools
import importlib.machinery
import os
import sys
import types
from typing import Any, Dict, Iterator, List, Tuple

from .._compat import cpython
from .._compat.cpython import instances_of
from .._compat.locks import patch_lock
from .._core.ops import PYBIND11, Function, Op
from .._launch.extension import Extension
from .._launch.hooking import LaunchHooks
from .._launch.loads import loads
from .._substitutes.registry import CPU_SUBSTITUTES, recognise
from .attribute import Attribute, Patch
from .builtins import Builtins


def _is_pybind11(value: Any) -> bool:
    """Whether it is a pybind11 function, which is sure to catch a C++ exception.

    The hidden first argument of such a function is its record.
    """
    if not isinstance(value, types.BuiltinFunctionType):
        return False
    record = type(value.__self__).__name__
    return record == "PyCapsule" or record.startswith("pybind11_detail_function_record")


def _functions(home: Any, prefix: str, seen: List[Any]) -> Iterator[Tuple[Any, str, Any]]:
    """The pybind11 functions of a module, its submodules and its classes, with names and homes."""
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


class ExtensionFinder:
    """Finds the extensions that are loaded while we patch, and those that were loaded before."""

    def __init__(self, hooks: LaunchHooks, builtins: Builtins) -> None:
        self._hooks = hooks
        self._builtins = builtins
        self._adopted: List[Extension] = []
        self._modules_sought = 0  # The watch's `modules_found`, when we last looked for them all.

    def patches(self) -> List[Patch]:
        return [
            self._hooks,
            Attribute(importlib.machinery.ExtensionFileLoader, "exec_module", self._after_import),
            Attribute(ctypes.CDLL, "__init__", self._after_dlopen),
        ]

    def look_if_needed(self) -> None:
        """LaunchHooks new libraries, and adopt the modules among them that were imported unseen."""
        if loads.are_unseen:
            self._hooks.search()
        if self._modules_sought != self._hooks.modules_found:
            found = self._hooks.modules_found
            if self._waiting():  # One that was built on the fly is not always in `sys.modules`.
                self._adopt_among([*sys.modules.values(), *instances_of(types.ModuleType)])
            self._modules_sought = found

    def _waiting(self) -> Dict[str, Extension]:
        """By their real paths, the watched modules whose functions are not ops yet."""
        modules = [each for each in self._hooks.extensions() if each.is_module]
        waiting = [each for each in modules if each not in self._adopted]
        return {extension.real_path: extension for extension in waiting}

    def _adopt_among(self, candidates: List[Any]) -> None:
        with patch_lock():
            waiting = self._waiting()
            for each in candidates if waiting else ():
                path = vars(each).get("__file__") if type(each) is types.ModuleType else None
                if isinstance(path, str) and os.path.realpath(path) in waiting:
                    self._adopt(each, waiting[os.path.realpath(path)])

    def _adopt(self, module: types.ModuleType, extension: Extension) -> None:
        """Make an op of each pybind11 function in the module."""
        found = list(_functions(module, f"{module.__name__}.", []))
        family = recognise({name: function.__doc__ or "" for function, name, _ in found})
        for function, name, home in found:
            qualified = f"{family or extension.package}::{name}"
            if (
                family is None and qualified in CPU_SUBSTITUTES
            ):  # A fork under the same name may differ.
                qualified += "@unknown"
            native = cpython.native(function)
            op = Op(PYBIND11, qualified, name, native, native)
            self._builtins.add_op(function, name, home, op)
        self._adopted.append(extension)

    def _after_import(self, native: Function) -> Function:
        @functools.wraps(native)
        def exec_module(loader: object, module: types.ModuleType) -> None:
            native(loader, module)
            self._hooks.search()
            self._adopt_among([module])

        return exec_module

    def _after_dlopen(self, native: Function) -> Function:
        @functools.wraps(native)
        def init(library: ctypes.CDLL, *args: Any, **kwargs: Any) -> None:
            native(library, *args, **kwargs)
            if not sys._getframe(1).f_globals.get("__name__", "").startswith("fallbackguard."):
                self._hooks.search()

        return init
