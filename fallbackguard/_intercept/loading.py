"""The patches that need no torch: the launch hooks, and those that find a library as it loads.

Importing this file gives them to `patching`.
"""

import atexit
import ctypes
import functools
import importlib.machinery
import sys
import types
from typing import Any, Callable, List

from .._core.launches import count_unanswered, launch_hooks
from .._core.ops import Function
from .._core.patching import OFF, Level, patching
from .._launch.loads import loads
from .attribute import Attribute, Patch

on_import: List[Callable[[types.ModuleType], None]] = []  # Each is given every new native module.


def _after_import(native: Function) -> Function:
    @functools.wraps(native)
    def exec_module(loader: object, module: types.ModuleType) -> None:
        native(loader, module)
        launch_hooks.search()
        for callback in on_import:
            callback(module)

    return exec_module


def _after_dlopen(native: Function) -> Function:
    @functools.wraps(native)
    def init(library: ctypes.CDLL, *args: Any, **kwargs: Any) -> None:
        native(library, *args, **kwargs)
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("fallbackguard."):
            launch_hooks.search()

    return init


def while_guarding(*patches: Patch) -> None:
    """Have these patches in place at every level but OFF."""
    are_on = False

    def apply(level: Level) -> None:
        nonlocal are_on
        if are_on != (level is not OFF):
            for patch in patches:
                patch.switch(not are_on)
            are_on = not are_on

    patching.add(apply)


def _look_for_new_libraries(level: Level) -> None:
    if level is not OFF and loads.are_unseen:
        launch_hooks.search()


while_guarding(
    launch_hooks,
    Attribute(importlib.machinery.ExtensionFileLoader, "exec_module", _after_import),
    Attribute(ctypes.CDLL, "__init__", _after_dlopen),
)
patching.add(_look_for_new_libraries)
atexit.register(count_unanswered)
atexit.register(launch_hooks.switch, False)
