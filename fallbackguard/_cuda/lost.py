"""Lost launches: those that the watch saw fail, and that no call has answered for yet.

They are one more error flag. While a thread has one, or reruns unknown code on the CPU, the hooks
hold every launch and ask what to do with it.
"""

import functools
import sys
import threading
import time
from typing import Callable, Dict, List, Optional, Set, TypeVar

from .._compat.cpython import Truth
from .._compat.interrupts import ProcessLock, bracket
from .._model import explain
from .._model.failures import Failure, Kinds
from .._state.escapes import counted
from .._state.process import state
from .._state.thread import thread
from . import hook
from .extension import Launch
from .flag import ErrorSource, flag

T = TypeVar("T")
NOBODY = 0  # In place of the id of a thread that is not Python's.


def _running_threads() -> Set[int]:
    """The threads that are inside Python code. Their frames must not be kept, nor their tensors."""
    return set(sys._current_frames())


class Lost:
    """One launch that did not start, and whose call has yet to raise."""

    def __init__(
        self, failure: Failure, launch: Launch, code: int, interrupt: Optional[BaseException]
    ) -> None:
        self.failure = failure
        self.launch = launch
        self.code = code  # CUDA's, or `hook.HELD` for a launch that a rerun tried to make.
        self.interrupt = interrupt  # What was raised in the listener. It is raised in our place.
        self.is_in_a_guard = thread.guard is not None
        self.is_in_a_pass = bool(state.passes)
        self.later_launches = 0  # Those that the extension has tried since, in vain.
        self.since = time.monotonic()


class LostLaunches(ErrorSource):
    """At most one lost launch for each thread."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._by_thread: Dict[int, Lost] = {}
        self._holders: Set[object] = set()  # Each rerun or capture that needs launches held.
        self.is_set = Truth(lambda: self._owner() in self._by_thread)

    def add(self, thread_id: int, lost: Lost) -> None:
        self._change(lambda: self._by_thread.update({thread_id: lost}))

    def own(self) -> Optional[Lost]:
        """The one that this thread must answer for, if there is one."""
        return self._by_thread.get(self._owner())

    def every(self) -> List[Lost]:
        return list(self._by_thread.values())

    def take(self, also: Kinds) -> Optional[Failure]:
        owner = self._owner()
        lost = self._change(lambda: self._by_thread.pop(owner, None))
        if lost is None:
            return None
        # The extension may have left the error in its flag, or gone on to copy from host pointers.
        if owner == threading.get_ident():
            lost.launch.extension.clear_error()
        if lost.interrupt is not None:
            raise lost.interrupt
        if owner not in (threading.get_ident(), NOBODY):
            raise counted(explain.leftover("an extension", lost.failure, "in another thread"))
        return lost.failure

    def abandon(self) -> None:
        """Forget this thread's own, since an interrupt has ended the call that lost it."""
        if threading.get_ident() in self._by_thread:
            self.take(())

    def take_from_autograd(self) -> Optional[Failure]:
        """Clear and return what autograd's own threads lost, in a pass that has since raised."""
        found = None
        running = _running_threads() if self._by_thread else set()
        for other, lost in list(self._by_thread.items()):
            if lost.is_in_a_pass and other not in running:
                found = self._change(functools.partial(self._by_thread.pop, other, lost)).failure
        return found

    def hold_for(self, holder: object, on: bool) -> None:
        """Hold every extension's launches for this holder's sake, or stop."""
        if on:
            self._holders.add(holder)
        else:
            self._holders.discard(holder)
        self._update()

    def hold_during(self, rerun: Callable[[], T]) -> T:
        """Call `rerun`, with every launch held meanwhile."""
        key = object()

        def leave() -> None:
            self.hold_for(key, False)
            lost = self._by_thread.get(threading.get_ident())
            if lost is not None and lost.code == hook.HELD:
                self.take(())

        return bracket(lambda: self.hold_for(key, True), rerun, leave)

    def _owner(self) -> int:
        """Whose lost launch this thread must answer for: its own, or one that would be missed."""
        me = threading.get_ident()
        if me in self._by_thread or not self._by_thread:
            return me
        running = _running_threads()
        for other, lost in list(self._by_thread.items()):
            if other not in running or not (state.scopes or lost.is_in_a_guard):
                return other
        return me

    def _change(self, change: Callable[[], T]) -> T:
        """Make a change, and have the hooks and the flag follow it whatever interrupts that."""
        return bracket(lambda: None, change, self._update)

    def _update(self) -> None:
        with self._lock():
            hook.hold(bool(self._by_thread or self._holders))
            flag.include(self, bool(self._by_thread))


lost_launches = LostLaunches()
