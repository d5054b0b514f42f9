"""Locks that a forked child can use."""

import os
import threading
from typing import Any, Dict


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


patch_lock = ProcessLock()  # Held for every change to the patches, the hooks or the open scopes.
