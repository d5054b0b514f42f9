"""Making an op of each pybind11 function of an extension whose launches are hooked."""

import os
import sys
import types
from typing import Any, Dict, Iterator, List, Tuple

from .._compat import cpython
from .._compat.cpython import instances_of
from .._compat.locks import patch_lock
from .._core.ops import PYBIND11, Op
from .._launch.extension import Extension
from .._launch.hooking import LaunchHooks
from .._substitutes.registry import CPU_SUBSTITUTES, recognise
from .builtins import Builtins


def _is_pybind11(value: Any) -> bool:
    """Whether the value is a pybind11 function, which is sure to catch a C++ exception.

    The hidden first argument of such a function is its record.
    """
    if not isinstance(value, types.BuiltinFunctionType):
        return False
    record = type(value.__self__).__name__
    return record == "PyCapsule" or record.startswith("pybind11_detail_function_record")


def _functions(namespace: Any, prefix: str, seen: List[Any]) -> Iterator[Tuple[Any, str, Any]]:
    """Yield (function, name, namespace) for the pybind11 functions in a module, at any depth."""
    seen.append(namespace)
    for name, value in list(vars(namespace).items()):
        if isinstance(value, (types.ModuleType, type)):
            owner = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            if f"{owner}.".startswith(prefix) and not any(value is each for each in seen):
                yield from _functions(value, prefix, seen)
        elif name == "__call__" or not name.startswith("__"):
            is_method = type(value).__name__ in ("instancemethod", "staticmethod")
            function = value.__func__ if is_method else value
            if _is_pybind11(function):
                yield function, name, namespace


class ExtensionFinder:
    """Finds the extensions that are loaded while we patch, and those that were loaded before."""

    def __init__(self, hooks: LaunchHooks, builtins: Builtins) -> None:
        self._hooks = hooks
        self._builtins = builtins
        self._registered: List[Extension] = []
        self._modules_sought = 0  # The hooks' `modules_found` at our last search for modules.

    def look_if_needed(self) -> None:
        """Register the hooked modules that were imported unseen."""
        if self._modules_sought != self._hooks.modules_found:
            found = self._hooks.modules_found
            if self._waiting():  # A module built on the fly is not always in `sys.modules`.
                self.register_among([*sys.modules.values(), *instances_of(types.ModuleType)])
            self._modules_sought = found

    def _waiting(self) -> Dict[str, Extension]:
        """Return the hooked modules whose functions are not ops yet, by their real paths."""
        modules = [each for each in self._hooks.extensions() if each.is_module]
        waiting = [each for each in modules if each not in self._registered]
        return {extension.real_path: extension for extension in waiting}

    def register_among(self, candidates: List[Any]) -> None:
        with patch_lock():
            waiting = self._waiting()
            for each in candidates if waiting else ():
                path = vars(each).get("__file__") if type(each) is types.ModuleType else None
                if isinstance(path, str) and os.path.realpath(path) in waiting:
                    self._register(each, waiting[os.path.realpath(path)])

    def _register(self, module: types.ModuleType, extension: Extension) -> None:
        """Make an op of each pybind11 function in the module."""
        found = list(_functions(module, f"{module.__name__}.", []))
        known_extension = recognise({name: function.__doc__ or "" for function, name, _ in found})
        for function, name, namespace in found:
            qualified = f"{known_extension or extension.package}::{name}"
            # A fork under a known extension's name may compute something else.
            if known_extension is None and qualified in CPU_SUBSTITUTES:
                qualified += "@unknown"
            native = cpython.native(function)
            op = Op(PYBIND11, qualified, name, native, native)
            self._builtins.add_op(function, name, namespace, op)
        self._registered.append(extension)
