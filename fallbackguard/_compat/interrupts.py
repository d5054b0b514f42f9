"""Clean-ups that survive Ctrl-C, and locks that survive a fork."""

import os
import threading
from typing import Any, Callable, Dict, TypeVar

T = TypeVar("T")


def bracket(enter: Callable[[], Any], body: Callable[[], T], leave: Callable[[], Any]) -> T:
    """Call `enter`, `body` and `leave`, and give the body's result.

    Unlike in a `with` block, `leave` runs to its end wherever a signal's exception lands.
    `leave` must be safe to run twice, and after an `enter` that did not finish.
    """
    try:
        try:
            enter()
            return body()
        finally:
            leave()
    except BaseException:
        leave()
        raise


class ProcessLock:
    """A re-entrant lock, used as `with lock():`.

    A forked child gets a new one, since the old one's owner may be gone. Python 3.6 has no
    `os.register_at_fork`, so there the locks are kept by process id.
    """

    def __init__(self) -> None:
        self._locks: Dict[int, Any] = {}
        self._hears_of_forks = hasattr(os, "register_at_fork")
        if self._hears_of_forks:
            os.register_at_fork(after_in_child=self._locks.clear)

    def __call__(self) -> Any:
        pid = 0 if self._hears_of_forks else os.getpid()
        return self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())
