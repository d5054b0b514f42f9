"""Pending launch errors: those that the hook has seen, and that no call has raised for yet.

A *blocking* error is of a launch that did not start, in code that may not have noticed. While a
thread has one, its later launches are blocked, since they would work on garbage.

Any other error is one that the library was told of, and may cope with: it may ask for shared memory
only to learn what fits. Such an error counts only if the call then fails.
"""

import sys
import threading
import time
from typing import Callable, Dict, Optional, Set, TypeVar

from .._compat.locks import ProcessLock
from . import hook
from .extension import Launch
from .failures import Failure

T = TypeVar("T")
NOBODY = 0  # In place of the id of a thread that is not Python's.


class PendingError:
    """One launch that has failed."""

    def __init__(
        self,
        failure: Failure,
        launch: Launch,
        code: int,
        interrupt: Optional[BaseException] = None,
        is_blocking: bool = True,
    ) -> None:
        self.failure = failure
        self.launch = launch
        self.code = code  # CUDA's, or `hook.BLOCKED` for a launch that a CPU rerun tried to make.
        self.interrupt = interrupt  # What was raised in the listener, to be raised in our place.
        self.is_blocking = is_blocking
        self.may_mislead = False  # The library may be told that a launch which we drop was made.
        self.first_argument = b""
        self.launch_count = hook.launch_count()
        self.blocked_launches = 0  # How many launches the library has tried since, in vain.
        self.since = time.monotonic()


class PendingErrors:
    """At most one pending error for each thread. The one instance is `pending`."""

    def __init__(self) -> None:
        self.by_thread: Dict[int, PendingError] = {}
        self.on_change: Callable[[], None] = lambda: None  # Called when `by_thread` has changed.
        self._blockers: Set[object] = set()  # Each CPU rerun or capture that blocks launches.
        self._lock = ProcessLock()

    def add(self, thread_id: int, error: PendingError) -> None:
        self.by_thread[thread_id] = error
        self._update()

    def blocking(self) -> Optional[PendingError]:
        """Return the error that blocks this thread's launches, if there is one."""
        error = self.by_thread.get(threading.get_ident()) or self.by_thread.get(NOBODY)
        return error if error is not None and error.is_blocking else None

    def take(self, has_failed: bool) -> Optional[Failure]:
        """Clear and return this thread's error. `has_failed` says how its call has ended."""
        if not self.by_thread:
            return None
        error = self._pop(threading.get_ident())
        if error is None:
            error = self._pop(NOBODY)
            return None if error is None else error.failure
        if not error.is_blocking and not (has_failed and error.launch_count == hook.launch_count()):
            return None  # The library has coped.
        # The library may have left the error in its runtime, or gone on to use host pointers.
        error.launch.extension.clear_error()
        if error.interrupt is not None:
            raise error.interrupt
        return error.failure

    def forget(self) -> None:
        """Drop this thread's error, which the library has dealt with."""
        self._pop(threading.get_ident())

    def take_orphan(self, from_any_thread: bool) -> Optional[Failure]:
        """Clear and return a blocking error that its own thread will never take."""
        running = set(sys._current_frames()) if self.by_thread else set()
        for thread_id in list(self.by_thread):
            if from_any_thread or thread_id not in running:
                error = self._pop(thread_id)
                if error is not None and error.is_blocking:
                    return error.failure
        return None

    def block_for(self, blocker: object, on: bool) -> None:
        """Have the listener asked about every extension's launches, or stop that."""
        if on:
            self._blockers.add(blocker)
        else:
            self._blockers.discard(blocker)
        self._update()

    def block_during(self, rerun: Callable[[], T]) -> T:
        """Call a CPU rerun, with the listener asked about every launch meanwhile."""
        key = object()
        try:
            self.block_for(key, True)
            return rerun()
        finally:
            self.block_for(key, False)
            error = self.by_thread.get(threading.get_ident())
            if error is not None and error.code == hook.BLOCKED:
                self.take(has_failed=True)

    def _pop(self, thread_id: int) -> Optional[PendingError]:
        error = self.by_thread.pop(thread_id, None)
        if error is not None:
            self._update()
        return error

    def _update(self) -> None:
        with self._lock():
            has_blocking = any(each.is_blocking for each in list(self.by_thread.values()))
            hook.block_launches(has_blocking or bool(self._blockers))
            self.on_change()


pending = PendingErrors()
