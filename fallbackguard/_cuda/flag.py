"""CUDA's error flag.

A refused launch only sets a flag, one for each thread and each copy of the CUDA runtime. Whoever
reads it next raises. So we read it before and after each op.
"""

import ctypes
import os
from typing import Any, Callable, Iterable, List, Optional

import torch

from .._compat.cpython import Truth, truth_of
from .._compat.devices import cuda_started
from .._compat.interrupts import ProcessLock
from .._model import failures
from .._model.errors import EXTENSION_CURE, FallbackError, cannot_rerun, unclaimed
from .._model.failures import Failure
from .._state.process import thread


class ErrorSource:
    """Something that keeps an error for each thread, until it is cleared."""

    is_set: Any
    text: Callable[[], str]
    clear: Callable[[], Any]

    def take(self, also: Iterable[Any]) -> Optional[Failure]:
        failure = failures.rescuable_text(self.text(), also)
        if failure:
            self.clear()
        return failure


class Runtime(ErrorSource):
    """The copy of the CUDA runtime that a loaded library calls."""

    def __init__(self, path: str) -> None:
        library = ctypes.PyDLL(path, mode=os.RTLD_NOLOAD)
        self.peek, self.clear = library.cudaPeekAtLastError, library.cudaGetLastError
        self._explain = library.cudaGetErrorString
        self._explain.restype = ctypes.c_char_p
        self.address = ctypes.cast(self.peek, ctypes.c_void_p).value
        self.is_set = truth_of(self.peek)

    def text(self) -> str:
        return f"CUDA error: {self._explain(self.peek()).decode()}"


def _runtime_of(path: str) -> Optional[Runtime]:
    try:
        return Runtime(path)
    except (OSError, AttributeError):  # Not loaded, no CUDA in it, or a static runtime.
        return None


def torch_runtime() -> Optional[Runtime]:
    # Through this library, since torchvision may load a second libcudart with a flag of its own.
    return _runtime_of(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10_cuda.so"))


class Flag:
    """Test `is_set` or `may_be_set` for truth, then call `take`.

    `is_set` costs next to nothing, and is never true for a static runtime. `may_be_set` always is.
    """

    def __init__(self) -> None:
        self.others: List[Any] = []  # Flags that are not CUDA's own.
        self._lock = ProcessLock()
        self._torch: Optional[Runtime] = None
        self._runtimes: List[Runtime] = []
        self._libraries: Optional[int] = None  # How many were loaded when we last looked.
        self.bind()

    def include(self, other: Any, wanted: Callable[[], bool]) -> None:
        """Read another flag too, or stop. Each makes every op a little slower."""
        with self._lock():
            self.others = [each for each in self.others if each is not other] + [other] * wanted()
            self.bind()

    def bind(self) -> None:
        cheap: Any = self._torch.is_set if self._torch else False
        certain: Any = cheap if self._torch else True
        if self._libraries is None:
            cheap = certain = Truth(self._has_just_started)
        self.is_set, self.may_be_set = self._or_others(cheap), self._or_others(certain)

    def _or_others(self, truth: Any) -> Any:
        others = [runtime.is_set for runtime in self.others]
        return Truth(lambda: any(others) or truth) if others else truth

    def _has_just_started(self) -> bool:
        if not cuda_started():
            return False  # Asking the runtime would start it.
        self._find_runtimes()
        return bool(self.may_be_set)

    def _find_runtimes(self) -> None:
        libraries = list(torch.ops.loaded_libraries)
        self._torch = torch_runtime()
        found = filter(None, [self._torch, *map(_runtime_of, libraries)])
        self._runtimes = list({runtime.address: runtime for runtime in found}.values())
        self._libraries = len(libraries)
        self.bind()

    def may_be_set_anywhere(self) -> bool:
        """The same for every runtime, since an extension may bring its own."""
        if (
            flag_for_any_thread.is_set
            or self.may_be_set
            or self._libraries not in (None, len(torch.ops.loaded_libraries))
        ):
            return True
        return any([runtime.is_set for runtime in self._runtimes])

    def take(self, also: Iterable[Any]) -> Optional[Failure]:
        """Clear and return a pending failure of a kind that we rescue. Others are left to torch."""
        started = cuda_started()
        if started and self._libraries != len(torch.ops.loaded_libraries):
            self._find_runtimes()
        found = None
        for source in [*(self._runtimes if started else ()), *self.others]:
            found = source.take(also) or found if source.is_set else found
        if found is None and started and self._torch is None:
            return thread.call(lambda: _take_through_a_kernel(also), suspended=True)
        return found


def _take_through_a_kernel(also: Iterable[Any]) -> Optional[Failure]:
    """Where torch's runtime is static, only one of its own kernels can read the flag."""
    failure = None
    for _ in range(2):
        try:
            torch.ones(1, dtype=torch.int16, device="cuda")
            return failure
        except RuntimeError as error:
            failure = failures.rescuable(error, also)
            if failure is None:
                raise
    return None  # This kernel is itself refused, so it can tell us nothing.


class _ForAnyThread:
    """The flag, once the launch watch has told of the extension's own threads.

    It does that by a pending call, which Python may put off while one thread keeps the GIL.
    """

    _make_pending_calls = truth_of(ctypes.pythonapi.Py_MakePendingCalls)

    @property
    def is_set(self) -> Any:
        return self._make_pending_calls or flag.is_set


flag, flag_for_any_thread = Flag(), _ForAnyThread()


def leftover(failure: Failure, when: str) -> FallbackError:
    if failure.kernel:
        return cannot_rerun(failure, when)
    return unclaimed(
        failure,
        f"A kernel launch was refused {when}, probably in code that does not check for errors, "
        "such as an extension that cannot be watched. Its output is garbage, so nothing was "
        "rescued. " + EXTENSION_CURE,
    )


def require_clear(when: str, also: Iterable[Any]) -> None:
    failure = flag.take(also)
    if failure:
        raise leftover(failure, when)
