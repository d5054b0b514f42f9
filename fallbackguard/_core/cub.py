"""Refusals inside cub, which old torch would lose.

cub reads CUDA's last error, clears it, and returns the error. torch 1.10 drops what cub returns.
Only cub and thrust call `cudaPeekAtLastError`, so we listen there at no cost to other ops.
"""

import atexit
import contextlib
import itertools
import os
import threading
from typing import Dict, Iterator, List, Optional

import torch

from .._compat.cpython import LazyBool
from .._launch.hook import REFUSED, Frame, Hook, Shared
from .._launch.libraries import Library, Slot
from .last_error import ErrorSource, Runtime, last_error, torch_runtime
from .state import state
from .thread import thread

_LIBRARIES = ("libtorch_cuda.so", "libtorch_cuda_cu.so")


class CubErrors(ErrorSource):
    """A copy of each thread's last error that cub cannot clear, and the patch that fills it."""

    def __init__(self) -> None:
        self._texts: Dict[int, str] = {}  # By thread.
        self._runtime: Optional[Runtime] = None
        self._slots: Optional[List[Slot]] = None
        self._hook = 0
        self.is_set = LazyBool(lambda: threading.get_ident() in self._texts)

    def switch(self, on: bool) -> None:
        with contextlib.suppress(OSError):  # This machine has no hook, or a slot's page is locked.
            if self._slots is None and on:
                self._slots = self._prepare()
            for slot in self._slots or ():
                slot.point_at(self._hook if on else None)

    def _prepare(self) -> List[Slot]:
        """Make the hook, and find the slots that it goes in."""
        self._runtime = torch_runtime()
        if self._runtime is None or self._runtime.address is None:
            return []
        # With a switch of its own, the hook never blocks a call.
        self._hook = Hook(self._runtime.address, self._listen, lambda *_: None, Shared()).address
        atexit.register(self.switch, False)  # The hook must not outlive the interpreter.
        return list(_slots_of_peek())

    def _listen(self, frame: Frame, interrupt: Optional[BaseException]) -> int:
        """Keep any refusal that `cudaPeekAtLastError` has given."""
        assert self._runtime is not None
        code: int = frame.code
        if code in REFUSED and (state.scopes or thread.guard or state.passes):
            self._texts[threading.get_ident()] = self._runtime.text()
            last_error.include(self, True)
        return code

    def text(self) -> str:
        return self._texts[threading.get_ident()]

    def clear(self) -> None:
        del self._texts[threading.get_ident()]


def _slots_of_peek() -> Iterator[Slot]:
    """Yield the slots through which torch's libraries call `cudaPeekAtLastError`."""
    for name in _LIBRARIES:
        library = Library.if_loaded(os.path.join(os.path.dirname(torch.__file__), "lib", name))
        if library is not None:
            found = (at for name, at in library.imports() if name == "cudaPeekAtLastError")
            yield from map(Slot, itertools.islice(found, 1))
