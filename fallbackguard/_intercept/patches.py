"""Every change that we make to torch: putting them in, and taking them out.

Importing this file gives `patching` the function that does so.
"""

from typing import List, Optional

from .._backward import custom, data_writes, dispatched, engine, isolation
from .._compat import dispatch, namespaces
from .._compat.compiler import hide_from_compiler
from .._core import launches
from .._core.cub import CubErrors
from .._core.patching import FAST_PATH, OFF, SLOW_PATH, Level, patching
from .._core.state import State
from . import graphs, loading, script, torch_ops
from .attribute import Patch
from .builtins import Builtins
from .handlers import Table
from .pybind11 import ExtensionFinder

table = Table(isolation.run, isolation.applies_to)
torch_builtins = Builtins(table, namespaces.torch_namespaces)
_extension_builtins = Builtins(table, namespaces.op_namespaces)
_extension_finder = ExtensionFinder(launches.launch_hooks, _extension_builtins)
_subclass_patch = torch_builtins.subclass_patch()
_HANDLERS = {FAST_PATH: table.fast, SLOW_PATH: table.slow}
# The patches that are in place at every level but OFF.
_FOR_ANY_GUARD: List[Patch] = [
    *([] if dispatch.has_modes else [CubErrors()]),
    engine.patch(dispatched.DispatchedOps(table)),
    *graphs.patches(),
    custom.patch(),
    *data_writes.patches(),
    *dispatched.patches(),
    *torch_ops.patches(table, _extension_builtins),
    *script.patches(table),
]


class _Patches:
    """The level that the patches are at."""

    def __init__(self) -> None:
        self._level: Optional[Level] = OFF  # None while the level is changing.
        # torch's builtins keep our types while a guard lives, so that the guard's calls are cheap.
        self._has_builtins = False

    def apply(self, wanted: Level) -> None:
        """Make torch match this level."""
        if wanted is not self._level:
            before, self._level = self._level, None
            if wanted is OFF:
                self._take_out()
            else:
                self._put_in(wanted, is_first=before is None or before is OFF)
            self._level = wanted
        if wanted is not OFF:
            _extension_finder.look_if_needed()

    def _take_out(self) -> None:
        if self._has_builtins:
            torch_builtins.redirect.switch(False, None)
        _extension_builtins.redirect.switch(False, None)
        for patch in (_subclass_patch, *_FOR_ANY_GUARD):
            patch.switch(False)
        self._has_builtins = False

    def _put_in(self, level: Level, is_first: bool) -> None:
        if is_first:
            for patch in _FOR_ANY_GUARD:
                patch.switch(True)
            _extension_builtins.search()
            _extension_builtins.redirect.switch(True, table.fast)
        if level >= FAST_PATH and (is_first or not self._has_builtins):
            self._has_builtins = True
            _subclass_patch.switch(True)
            torch_builtins.search()
        if self._has_builtins:
            torch_builtins.redirect.switch(True, _HANDLERS.get(level))


hide_from_compiler(State.open_scope)
hide_from_compiler(State.close_scope)
loading.on_import.append(lambda module: _extension_finder.register_among([module]))
patching.add(_Patches().apply)
