"""Putting the patches in place, and taking them out again.

Nobody says what to patch. Each scope, guard and rerun notes in the state what it needs, and
`settle` makes torch match. So a step that Ctrl-C or an error cut short is mended by the next one.
"""

from typing import Any, Callable, List, Optional, TypeVar

import torch

from .._compat import dispatch
from .._compat.interrupts import bracket
from .._cuda.cub import lost_errors
from .._cuda.watch import watch
from .._model.errors import FallbackError
from .._model.options import Options
from .._state.process import Lease, state, thread
from .builtins import extension_builtins, torch_builtins
from .table import table

T = TypeVar("T")

OFF = 0
DORMANT = 1  # A guard is alive. Extensions come to us, and torch's builtins run natively.
QUICK = 2  # The builtins come to us, and healthy ones take the fast path.
CAREFUL = 3  # Every one takes the slow path.
_HANDLERS = {QUICK: table.quick, CAREFUL: table.careful}
_ABSENT = object()


class Attribute:
    """A patch on a class. `make(original)` must pass on any call that is not guarded."""

    def __init__(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._make = owner, name, make
        self._original = self._patch = _ABSENT

    def switch(self, on: bool) -> None:
        """A patch that somebody else has put over ours is left alone."""
        owner, name = self._owner, self._name
        now = vars(owner).get(name, _ABSENT)
        is_ours = now is self._patch and now is not _ABSENT
        if on and not is_ours:
            if now is not self._original or self._patch is _ABSENT:
                self._original, self._patch = now, self._make(getattr(owner, name, None))
            setattr(owner, name, self._patch)
        elif is_ours and not on:
            if self._original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, self._original)


def _init_subclass(original: Any) -> Any:
    def init_subclass(kind: Any, **options: Any) -> None:
        super(torch.Tensor, kind).__init_subclass__(**options)
        torch_builtins.redirect.mend(kind)

    return classmethod(init_subclass)


def _never_rerun(collective: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if thread.rerun is not None:
            raise FallbackError("it calls a distributed collective, which must not run twice")
        return collective(*args, **kwargs)

    return call


_GROUP: Any = getattr(torch.distributed, "ProcessGroup", object)
_COLLECTIVES = (
    "allreduce allreduce_coalesced broadcast reduce allgather _allgather_base gather scatter "
    "reduce_scatter _reduce_scatter_base alltoall alltoall_base send recv barrier"
).split()


class Patches:
    def __init__(self) -> None:
        self.attributes: List[Any] = [] if dispatch.has_modes else [lost_errors]
        self._with_builtins = [Attribute(torch.Tensor, "__init_subclass__", _init_subclass)] + [
            Attribute(_GROUP, name, _never_rerun) for name in _COLLECTIVES if name in vars(_GROUP)
        ]
        self.find_extensions: Callable[[], None] = lambda: None
        self._level: Optional[int] = OFF  # None while it is changing.
        self._has_builtins = False  # They stay while a guard lives, so that its calls are cheap.

    def settle(self) -> None:
        with state.lock():
            while True:  # A guard can be collected at any moment, and that calls us again.
                wanted = max(state.levels.values(), default=DORMANT if state.leases else OFF)
                if wanted == self._level:
                    return self._look_for_extensions()
                before, self._level = self._level, None
                self._switch(before, wanted)
                self._level = wanted

    def _look_for_extensions(self) -> None:
        if self._level and watch.has_news():
            self.find_extensions()

    def _switch(self, before: Optional[int], level: int) -> None:
        if level == OFF:
            if self._has_builtins:
                torch_builtins.redirect.switch(False, None)
            extension_builtins.redirect.switch(False, None)
            for attribute in self._with_builtins + self.attributes:
                attribute.switch(False)
            self._has_builtins = False
            return
        if not before:
            for attribute in self.attributes:
                attribute.switch(True)
            extension_builtins.search()
            extension_builtins.redirect.switch(True, table.quick)
        if level >= QUICK and (not before or not self._has_builtins):
            self._has_builtins = True
            for attribute in self._with_builtins:
                attribute.switch(True)
            torch_builtins.search()
        if self._has_builtins:
            torch_builtins.redirect.switch(True, _HANDLERS.get(level))

    def need(self, user: object, level: int) -> None:
        """Say what this user needs from now on."""
        with state.lock():
            if level == OFF:
                state.levels.pop(user, None)
            else:
                state.levels[user] = level
            self.settle()

    def call_at(self, level: int, fn: Callable[[], T]) -> T:
        user = object()
        return bracket(lambda: self.need(user, level), fn, lambda: self.need(user, OFF))

    def lease(self, options: Options) -> Lease:
        """Keep the patches in place for as long as the result is alive."""
        lease = state.new_lease(options)
        self.settle()
        return lease


patches = Patches()
state.after_lease = patches.settle
