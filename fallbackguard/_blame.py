"""Is a CUDA error pending, and whose is it?

A refused launch only sets a flag, one for each thread and each copy of the CUDA runtime. Whoever
reads it next raises. So we read it before an op, and after any op that may not read it itself.
"""

import ctypes
import os
from typing import Any, Callable, Iterable, List, Optional

import torch

from . import _classify, _compat
from ._classify import Failure
from ._errors import EXTENSION_CURE, FallbackError, unclaimed


class _Runtime:
    """The copy of the CUDA runtime that a loaded library calls."""

    def __init__(self, path: str) -> None:
        library = ctypes.PyDLL(path, mode=os.RTLD_NOLOAD)  # PyDLL keeps the GIL: it is quicker.
        self.peek, self.clear = library.cudaPeekAtLastError, library.cudaGetLastError
        self.explain = library.cudaGetErrorString
        self.explain.restype = ctypes.c_char_p
        self.address = ctypes.cast(self.peek, ctypes.c_void_p).value


def _runtime_of(path: str) -> Optional[_Runtime]:
    try:
        return _Runtime(path)
    except (OSError, AttributeError):  # Not loaded, no CUDA in it, or a static runtime.
        return None


def _torch_runtime() -> Optional[_Runtime]:
    # Through this library, since torchvision may load a second libcudart with a flag of its own.
    return _runtime_of(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10_cuda.so"))


class Flag:
    def __init__(self) -> None:
        self._simulated: Optional[Callable[[], List[str]]] = None
        self._always_look = False
        self.forget()

    def forget(self) -> None:
        self._torch: Optional[_Runtime] = None
        self._runtimes: List[_Runtime] = []
        self._libraries = -1
        self._peek: Callable[[], Any] = self._peek_once_started
        self._bind()

    def simulate(self, texts: Optional[Callable[[], List[str]]], always_look: bool = False) -> None:
        """Add a flag of `testing`'s: `texts()` is the list of this thread's pending errors."""
        self._simulated, self._always_look = texts, always_look
        self._bind()

    def _bind(self) -> None:
        texts, always = self._simulated, self._always_look
        # Truthy if torch's runtime may hold an error. This is on every op's path.
        self.peek = self._peek if texts is None else lambda: always or texts() or self._peek()

    def _peek_once_started(self) -> Any:
        if not torch.cuda._initialized or not _compat.cuda_started():
            return 0  # Asking the runtime would start it.
        self._find_runtimes()
        return self._peek()

    def _find_runtimes(self) -> None:
        libraries = list(torch.ops.loaded_libraries)
        self._torch = _torch_runtime()
        found = filter(None, [self._torch, *map(_runtime_of, libraries)])
        self._runtimes = list({runtime.address: runtime for runtime in found}.values())
        self._libraries = len(libraries)
        self._peek = self._torch.peek if self._torch else int
        self._bind()

    def raised(self) -> bool:
        """Whether any runtime may hold an error."""
        if self._simulated and self._simulated():
            return True
        if not torch.cuda._initialized:
            return False
        if self._torch is None or self._libraries != len(torch.ops.loaded_libraries):
            return True
        for runtime in self._runtimes:
            if runtime.peek():
                return True
        return False

    def take(self, also: Iterable[Any]) -> Optional[Failure]:
        """Clear and return a pending failure of a kind that we rescue. Others are left to torch."""
        if self._simulated and self._simulated():
            return _classify.rescuable_text(self._simulated().pop(), also)
        if not _compat.cuda_started():
            return None
        if self._libraries != len(torch.ops.loaded_libraries):
            self._find_runtimes()
        for runtime in self._runtimes:
            code = runtime.peek()
            if code:
                text = f"CUDA error: {runtime.explain(code).decode()}"
                failure = _classify.rescuable_text(text, also)
                if failure:
                    runtime.clear()
                    return failure
        return None if self._torch else _take_through_a_kernel(also)


def _take_through_a_kernel(also: Iterable[Any]) -> Optional[Failure]:
    """Where torch's runtime is static, only one of its own kernels can read the flag."""
    failure = None
    for _ in range(2):
        try:
            _compat.functions.ones(1, dtype=torch.int16, device="cuda")
            return failure
        except RuntimeError as error:
            failure = _classify.rescuable(error, also)
            if failure is None:
                raise
    return None  # This kernel is itself refused, so it can tell us nothing.


flag = Flag()


def leftover(failure: Failure, when: str) -> FallbackError:
    return unclaimed(
        failure,
        f"A kernel launch was refused {when}, probably in code that does not check for errors, "
        "such as a pybind11 extension. Its output is garbage, so nothing was rescued. "
        + EXTENSION_CURE,
    )


def require_clear(when: str, also: Iterable[Any]) -> None:
    failure = flag.take(also)
    if failure:
        raise leftover(failure, when)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=flag.forget)
