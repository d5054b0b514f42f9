"""Denials: requests for more shared memory than the GPU has, which the extension was told of.

A library may ask only to learn what fits, and then use a smaller kernel. So a denial counts as a
refusal only if the call raises, or a launch fails, before any launch has succeeded.
"""

import threading
from typing import Callable, Dict, NamedTuple, Optional, TypeVar

from .._compat.cpython import Truth
from .._compat.interrupts import ProcessLock, bracket
from .._model.failures import Failure, Kinds
from . import hook
from .extension import Extension
from .flag import ErrorSource, flag

T = TypeVar("T")


class _Denial(NamedTuple):
    failure: Failure
    extension: Extension
    launch_count: int


class Denials(ErrorSource):
    """Each thread's latest denial. It lasts until the thread next takes from the flag."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._by_thread: Dict[int, _Denial] = {}
        self.is_set = Truth(lambda: threading.get_ident() in self._by_thread)

    def add(self, failure: Failure, extension: Extension) -> None:
        denial = _Denial(failure, extension, hook.launch_count())
        self._change(lambda: self._by_thread.update({threading.get_ident(): denial}))

    def take(self, also: Kinds) -> Optional[Failure]:
        """Forget the denial, since the library has coped with it."""
        self._pop()
        return None

    def take_after_error(self, also: Kinds) -> Optional[Failure]:
        denial = self._pop()
        if denial is None or denial.launch_count != hook.launch_count():
            return None
        denial.extension.clear_error()  # Or the next route's first op would raise it.
        return denial.failure

    def _pop(self) -> Optional[_Denial]:
        return self._change(lambda: self._by_thread.pop(threading.get_ident(), None))

    def _change(self, change: Callable[[], T]) -> T:
        return bracket(lambda: None, change, self._update)

    def _update(self) -> None:
        with self._lock():
            flag.include(self, bool(self._by_thread))


denials = Denials()
