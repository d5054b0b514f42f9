"""How much of torch must be patched, and for whom.

Nobody patches or unpatches directly. Scopes, guards and fallbacks say here which level they need,
and the highest level that anybody needs is applied.
"""

import enum
import weakref
from typing import Callable, Dict, List, TypeVar

from .._compat.locks import patch_lock
from .options import Options

T = TypeVar("T")


class Level(enum.IntEnum):
    """How much of torch is patched, from the least."""

    OFF = 0
    EXTENSIONS_ONLY = 1  # A guard is alive, but not running. torch's builtins run natively.
    FAST_PATH = 2  # The builtins come to us too, and a healthy one takes the fast path.
    SLOW_PATH = 3  # No builtin takes the fast path.


OFF, EXTENSIONS_ONLY, FAST_PATH, SLOW_PATH = Level  # An enum is slow to look into.


class KeepAlive:
    """Keeps the patches in place while it lives. A guard holds one, and so does a guarded graph."""


class Patching:
    """Applies the highest level needed, through the functions that `_intercept/` has added."""

    def __init__(self) -> None:
        self._appliers: List[Callable[[Level], None]] = []
        self.kept_alive: Dict[object, Options] = {}  # The options of each live `KeepAlive`.
        self._needs: Dict[object, Level] = {}
        self._is_applying = False

    def add(self, apply: Callable[[Level], None]) -> None:
        """Have this function make a group of patches match the level, from now on."""
        with patch_lock():
            self._appliers.append(apply)
            self._apply_highest()

    def need(self, user: object, level: Level) -> None:
        """Say which level this user needs from now on."""
        with patch_lock():
            if level is OFF:
                self._needs.pop(user, None)
            else:
                self._needs[user] = level
            self._apply_highest()

    def call_at(self, level: Level, fn: Callable[[], T]) -> T:
        """Call `fn` with the patches at this level, or at a higher one."""
        user = object()
        try:
            self.need(user, level)
            return fn()
        finally:
            self.need(user, OFF)

    def keep_alive(self, options: Options) -> KeepAlive:
        """Keep extensions and backward passes patched, for as long as the result is alive."""
        token, key = KeepAlive(), object()
        weakref.finalize(token, self._release, key).atexit = False
        with patch_lock():
            self.kept_alive[key] = options
            self._apply_highest()
        return token

    def _release(self, key: object) -> None:
        """Drop a dead `KeepAlive`. The collector calls this at any moment, so it must not block."""
        self.kept_alive.pop(key, None)
        lock = patch_lock()
        if not self.kept_alive and not self._is_applying and lock.acquire(blocking=False):
            try:
                self._apply_highest()
            finally:
                lock.release()

    def _apply_highest(self) -> None:
        idle = EXTENSIONS_ONLY if self.kept_alive else OFF
        try:
            self._is_applying = True
            level = max(self._needs.values(), default=idle)
            for apply in self._appliers:
                apply(level)
        finally:
            self._is_applying = False


patching = Patching()
