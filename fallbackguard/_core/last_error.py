"""CUDA's last error.

A refused launch only sets the last error, of which each copy of the CUDA runtime keeps one for each
thread. Whoever reads it next raises. So we read it before and after each op.
"""

import ctypes
import os
import sys
from typing import List, Optional, Set

from .._compat.cpython import LazyBool, lazy_bool_of
from .._compat.locks import ProcessLock
from .._compat.optional_torch import cuda_started
from .._launch import failures
from .._launch.failures import Failure, Kinds
from .._launch.pending import pending
from .ops import Op
from .thread import HOST, thread

# The launch hook tells of an extension's own threads by a pending call, which Python may put off
# while one thread keeps the GIL. `bool()` of this object makes those calls, and gives False.
make_pending_calls: object = lazy_bool_of(ctypes.pythonapi.Py_MakePendingCalls)


class ErrorSource:
    """Something that keeps an error for each thread, until it is cleared."""

    is_set: object  # True while this thread has an error.

    def text(self) -> str:
        raise NotImplementedError

    def clear(self) -> None:
        raise NotImplementedError

    def take(self, also: Kinds) -> Optional[Failure]:
        """Clear and return the error, if it is of a kind that we rescue."""
        failure = failures.rescuable_text(self.text(), also)
        if failure is not None:
            self.clear()
        return failure


class Runtime(ErrorSource):
    """The copy of the CUDA runtime that a loaded library calls."""

    def __init__(self, path: str) -> None:
        library = ctypes.PyDLL(path, mode=os.RTLD_NOLOAD)
        self.peek = library.cudaPeekAtLastError
        self._get = library.cudaGetLastError
        self._explain = library.cudaGetErrorString
        self._explain.restype = ctypes.c_char_p
        self.address = ctypes.cast(self.peek, ctypes.c_void_p).value
        self.is_set = lazy_bool_of(self.peek)

    def text(self) -> str:
        return f"CUDA error: {self._explain(self.peek()).decode()}"

    def clear(self) -> None:
        self._get()


def _runtime_of(path: str) -> Optional[Runtime]:
    try:
        return Runtime(path)
    except (OSError, AttributeError):  # Not loaded, no CUDA in it, or a static runtime.
        return None


def torch_runtime() -> Optional[Runtime]:
    """Return the runtime that torch calls. torchvision may load a second, with its own errors."""
    return _runtime_of(
        os.path.join(os.path.dirname(str(sys.modules["torch"].__file__)), "lib", "libc10_cuda.so")
    )


def _op_libraries() -> Set[str]:
    libraries: Set[str] = sys.modules["torch"].ops.loaded_libraries
    return libraries


class LastError:
    """This thread's last errors, from every source, as one. Test `is_set`, then call `take`.

    `is_set` costs next to nothing, and is never true for a static runtime. `may_be_set` always is.
    """

    def __init__(self) -> None:
        self.is_set: object = False
        self.may_be_set: object = False
        self._others: List[ErrorSource] = []  # The sources that are no CUDA runtime.
        self._lock = ProcessLock()
        self._torch: Optional[Runtime] = None
        self._runtimes: List[Runtime] = []
        self._libraries: Optional[int] = None  # How many were loaded when we last looked.
        self._choose_tests()
        pending.on_change = self._choose_tests

    def include(self, other: ErrorSource, is_wanted: bool) -> None:
        """Read another source of errors too, or stop. Each makes every op a little slower."""
        with self._lock():
            others = [each for each in self._others if each is not other]
            if is_wanted:
                others.append(other)
            self._others = others
            self._choose_tests()

    def _choose_tests(self) -> None:
        """Make `is_set` and `may_be_set` the fastest objects that can give their answers."""
        with self._lock():
            if self._libraries is None:
                self.is_set = self.may_be_set = self._or_others(LazyBool(self._has_just_started))
            elif self._torch is None:
                self.is_set = self._or_others(False)
                self.may_be_set = True
            else:
                self.is_set = self.may_be_set = self._or_others(self._torch.is_set)

    def _or_others(self, is_set: object) -> object:
        others = [source.is_set for source in self._others]
        if pending.by_thread:
            others.append(pending.by_thread)
        return LazyBool(lambda: any(others) or is_set) if others else is_set

    def _has_just_started(self) -> bool:
        """Answer for `is_set` until we have seen CUDA start. Asking its runtime would start it."""
        if not cuda_started():
            return False
        self._find_runtimes()
        return bool(self.may_be_set)

    def _find_runtimes(self) -> None:
        libraries = list(_op_libraries())
        self._torch = torch_runtime()
        found = filter(None, [self._torch, *map(_runtime_of, libraries)])
        self._runtimes = list({runtime.address: runtime for runtime in found}.values())
        self._libraries = len(libraries)
        self._choose_tests()

    def may_be_set_anywhere(self) -> bool:
        """Test `may_be_set` for every runtime, since an extension may bring its own."""
        if make_pending_calls or self.may_be_set:
            return True
        if self._libraries is not None and self._libraries != len(_op_libraries()):
            return True
        return any([runtime.is_set for runtime in self._runtimes])

    def may_be_set_around(self, op: Op) -> object:
        """Test for a last error, as thoroughly as is worth the cost before and after this op."""
        if op.is_builtin:
            return self.is_set
        return self.may_be_set_anywhere()

    def take(self, also: Kinds, has_raised: bool = False) -> Optional[Failure]:
        """Clear and return a pending failure of a kind that we rescue. Others are left to torch."""
        sources = list(self._others)
        started = cuda_started()
        if started:
            if self._libraries != len(_op_libraries()):
                self._find_runtimes()
            sources = [*self._runtimes, *sources]
        found = None
        for source in sources:
            if source.is_set:
                found = source.take(also) or found
        found = pending.take(has_failed=has_raised or found is not None) or found
        if found is None and started and self._torch is None:
            return thread.call(lambda: _take_through_a_kernel(also), mode=HOST)
        return found


def _take_through_a_kernel(also: Kinds) -> Optional[Failure]:
    """Read the last error of a static runtime, which only one of torch's own kernels can do."""
    import torch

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


last_error = LastError()
