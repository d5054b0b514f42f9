"""The CUDA graphs that are being captured.

A capture accepts a launch that would be refused, and fails as a whole at its end. So while one
runs, the hooks block every launch, and one that would be refused is dealt with before it is made.
"""

from typing import Set

from .._compat.locks import ProcessLock
from .hook import Shared
from .pending import pending


class Captures:
    """Blocks launches while any graph is being captured. `running` has a key for each capture."""

    def __init__(self) -> None:
        self.running: Set[object] = set()
        self.torch_switch = Shared()  # Nothing but a capture blocks torch's own launches.
        self._lock = ProcessLock()

    def begin(self, key: object) -> None:
        self.running.add(key)
        self._update()

    def end(self, *keys: object) -> None:
        self.running.difference_update(keys)
        self._update()

    def _update(self) -> None:
        with self._lock():
            self.torch_switch.is_blocking = bool(self.running)
            pending.block_for(self, bool(self.running))


captures = Captures()
