"""Putting the patches in place, and taking them out again.

Nobody says what to patch. Each scope, guard and route notes in the state which level it needs, and
`settle` makes torch match. So a step that Ctrl-C or an error cut short is mended by the next one.
"""

from typing import Callable, Optional, Sequence, TypeVar

from .._compat.cpython import soon
from .._compat.interrupts import bracket
from .._model.levels import CAREFUL, DORMANT, OFF, QUICK, Level
from .._model.options import Options
from .._state.guards import Lease
from .._state.process import state
from .attribute import Patch
from .builtins import Builtins
from .table import Table

T = TypeVar("T")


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
        self._handlers = {QUICK: table.quick, CAREFUL: table.careful}
        self._torch_builtins = torch_builtins
        self._extension_builtins = extension_builtins
        self._for_any_guard = for_any_guard
        self._with_builtins = with_builtins
        self._find_extensions = find_extensions
        self._settle_soon = soon(self.settle)
        self._level: Optional[Level] = OFF  # None while it is changing.
        self._has_builtins = False  # They stay while a guard lives, so that its calls are cheap.

    def settle(self) -> None:
        """Make torch match the highest level that anybody needs."""
        with state.lock():
            while True:  # A guard can be collected at any moment, and that calls us again.
                wanted = max(state.levels.values(), default=DORMANT if state.leases else OFF)
                if wanted is self._level:
                    break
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
            self._extension_builtins.redirect.switch(True, self._handlers[QUICK])
        if level >= QUICK and (is_first or not self._has_builtins):
            self._has_builtins = True
            for patch in self._with_builtins:
                patch.switch(True)
            self._torch_builtins.search()
        if self._has_builtins:
            self._torch_builtins.redirect.switch(True, self._handlers.get(level))

    def need(self, user: object, level: Level) -> None:
        """Say what this user needs from now on."""
        with state.lock():
            if level is OFF:
                state.levels.pop(user, None)
            else:
                state.levels[user] = level
            self.settle()

    def call_at(self, level: Level, fn: Callable[[], T]) -> T:
        user = object()
        return bracket(lambda: self.need(user, level), fn, lambda: self.need(user, OFF))

    def lease(self, options: Options) -> Lease:
        """Keep the patches in place for as long as the result is alive."""
        lease = state.new_lease(options, when_ended=self._settle_soon)
        self.settle()
        return lease
