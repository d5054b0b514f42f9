"""Refusals inside cub, which old torch would lose.

cub looks at the error flag, clears it, and returns the error. torch 1.10 drops what it
returns. Only cub and thrust call `cudaPeekAtLastError`, so we listen there at no cost to other ops.
"""

import atexit
import contextlib
import ctypes
import itertools
import os
import threading
from typing import Any, Dict

import torch

from .._compat.cpython import Truth
from .._state.process import state, thread
from .flag import ErrorSource, flag, torch_runtime
from .libraries import Library, Slot

_REFUSED = (7, 701)  # CUDA 10.1 renumbered the error.
_LIBRARIES = ("libtorch_cuda.so", "libtorch_cuda_cu.so")


class LostErrors(ErrorSource):
    """A second error flag for each thread, which cub cannot clear."""

    def __init__(self) -> None:
        self._texts: Dict[int, str] = {}
        self._slots: Any = None
        self._hook = ctypes.CFUNCTYPE(ctypes.c_int)(self._peek)
        self.is_set = Truth(lambda: threading.get_ident() in self._texts)

    def switch(self, on: bool) -> None:
        if self._slots is None and on:
            self._runtime: Any = torch_runtime()
            folder = os.path.join(os.path.dirname(torch.__file__), "lib")
            paths = [os.path.join(folder, name) for name in _LIBRARIES if self._runtime]
            self._slots = []
            for library in filter(None, map(Library.if_loaded, paths)):
                found = (at for name, at in library.imports() if name == "cudaPeekAtLastError")
                self._slots += map(Slot, itertools.islice(found, 1))
            atexit.register(self.switch, False)  # The hook must not outlive the interpreter.
        for slot in self._slots or ():
            with contextlib.suppress(OSError):  # Its page is locked.
                slot.point_at(ctypes.cast(self._hook, ctypes.c_void_p).value if on else None)

    def _peek(self) -> int:
        code: int = self._runtime.peek()
        if code in _REFUSED and (state.scoped or thread.guard or state.passes):
            self._texts[threading.get_ident()] = self._runtime.text()
            flag.include(self, lambda: True)
        return code

    def text(self) -> str:
        return self._texts[threading.get_ident()]

    def clear(self) -> None:
        del self._texts[threading.get_ident()]


lost_errors = LostErrors()
