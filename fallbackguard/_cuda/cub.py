"""Refusals inside cub, which old torch would lose.

cub looks at the error flag, clears it, and returns the error. torch 1.10 drops what it
returns. Only cub and thrust call `cudaPeekAtLastError`, so we listen there at no cost to other ops.
"""

import atexit
import ctypes
import os
import threading
from typing import Any, Dict

import torch

from .._compat.cpython import Truth
from .._state.process import state, thread
from .flag import flag, torch_runtime
from .libraries import import_slot

_REFUSED = (7, 701)  # CUDA 10.1 renumbered the error.
_LIBRARIES = ("libtorch_cuda.so", "libtorch_cuda_cu.so")


class LostErrors:
    """A second error flag for each thread, which cub cannot clear."""

    def __init__(self) -> None:
        self._texts: Dict[int, str] = {}
        self._slots: Any = None  # Each with what it held.
        self._hook = ctypes.CFUNCTYPE(ctypes.c_int)(self._peek)
        self.is_set = Truth(lambda: threading.get_ident() in self._texts)

    def switch(self, on: bool) -> None:
        if self._slots is None and on:
            self._runtime: Any = torch_runtime()
            folder = os.path.join(os.path.dirname(torch.__file__), "lib")
            paths = [os.path.join(folder, name) for name in _LIBRARIES if self._runtime]
            found = [import_slot(path, "cudaPeekAtLastError") for path in paths]
            self._slots = [(slot, slot.value) for slot in found if slot is not None]
            atexit.register(self.switch, False)  # The hook must not outlive the interpreter.
        for slot, original in self._slots or ():
            slot.value = ctypes.cast(self._hook, ctypes.c_void_p).value if on else original

    def _peek(self) -> int:
        code: int = self._runtime.peek()
        if code in _REFUSED and (state.scoped or thread.guard or state.passes):
            self._texts[threading.get_ident()] = self._runtime.text()
            if self not in flag.others:
                flag.others.append(self)
                flag.bind()
        return code

    def text(self) -> str:
        return self._texts[threading.get_ident()]

    def clear(self) -> None:
        del self._texts[threading.get_ident()]


lost_errors = LostErrors()
