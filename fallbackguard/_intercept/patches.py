"""Putting the patches in place, and taking them out again."""

from typing import Callable, Optional, Sequence

from .._state.patching import FAST_PATH, OFF, SLOW_PATH, Level
from .attribute import Patch
from .builtins import Builtins
from .table import Table


class Patches:
    """Every change that we make to torch and to the process, and the level that they are at."""

    def __init__(
        self,
        table: Table,
        torch_builtins: Builtins,
        extension_builtins: Builtins,
        for_any_guard: Sequence[Patch],
        with_builtins: Sequence[Patch],
        find_extensions: Callable[[], None],
    ) -> None:
        self._handlers = {FAST_PATH: table.quick, SLOW_PATH: table.careful}
        self._torch_builtins = torch_builtins
        self._extension_builtins = extension_builtins
        self._for_any_guard = for_any_guard
        self._with_builtins = with_builtins
        self._find_extensions = find_extensions
        self._level: Optional[Level] = OFF  # None while it is changing.
        self._has_builtins = False  # They stay while a guard lives, so that its calls are cheap.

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
            self._find_extensions()

    def _take_out(self) -> None:
        if self._has_builtins:
            self._torch_builtins.redirect.switch(False, None)
        self._extension_builtins.redirect.switch(False, None)
        for patch in (*self._with_builtins, *self._for_any_guard):
            patch.switch(False)
        self._has_builtins = False

    def _put_in(self, level: Level, is_first: bool) -> None:
        if is_first:
            for patch in self._for_any_guard:
                patch.switch(True)
            self._extension_builtins.search()
            self._extension_builtins.redirect.switch(True, self._handlers[FAST_PATH])
        if level >= FAST_PATH and (is_first or not self._has_builtins):
            self._has_builtins = True
            for patch in self._with_builtins:
                patch.switch(True)
            self._torch_builtins.search()
        if self._has_builtins:
            self._torch_builtins.redirect.switch(True, self._handlers.get(level))
