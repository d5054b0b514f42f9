"""Python's recursion limit, which our own frames must not count against."""

import contextlib
import sys

from .locks import ProcessLock


class _Room:
    """The frames that we have added to the limit."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._frames = 0

    def make(self, frames: int) -> None:
        """Have the limit this much higher than the program set it."""
        if frames != self._frames:
            # A limit that this thread is already past cannot be set. A later call sets it.
            with self._lock(), contextlib.suppress(RecursionError):
                sys.setrecursionlimit(sys.getrecursionlimit() - self._frames + frames)
                self._frames = frames


make_room = _Room().make
