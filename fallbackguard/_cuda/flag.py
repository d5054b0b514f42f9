"""Is a CUDA error pending, and whose is it?

A refused launch only sets a flag, one for each thread and each copy of the CUDA runtime. Whoever
reads it next raises. So we read it before an op, and after any op that may not read it itself.
"""

import ctypes
import os
from typing import Any, Callable, Iterable, List, Optional

import torch

from .. import _compat
from .._model import failures as _classify
from .._model.errors import EXTENSION_CURE, FallbackError, unclaimed
from .._model.failures import Failure


class _Slot(ctypes.Structure):
    _fields_ = [("number", ctypes.c_int), ("function", ctypes.c_void_p)]


class _TypeSpec(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("size", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    ]


_PY_NB_BOOL, _TYPE_NAME = 9, b"fallbackguard.Peek"
_new_type = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_TypeSpec))(
    ("PyType_FromSpec", ctypes.pythonapi)
)


def truth_of(address: int) -> Any:
    """An object that is true when the C function `int f(void)` at this address gives non-zero.

    Python calls the function directly, as the object's `__bool__`. A ctypes call, at the start of
    every op, would take several times as long.
    """
    slots = (_Slot * 2)(_Slot(_PY_NB_BOOL, address), _Slot(0, None))
    return _new_type(_TypeSpec(_TYPE_NAME, object.__basicsize__, 0, 0, slots))()


class _Truth:
    def __init__(self, test: Callable[[], Any]) -> None:
        self._test = test

    def __bool__(self) -> bool:
        return bool(self._test())


class _Runtime:
    """The copy of the CUDA runtime that a loaded library calls."""

    def __init__(self, path: str) -> None:
        library = ctypes.PyDLL(path, mode=os.RTLD_NOLOAD)
        self.peek, self.clear = library.cudaPeekAtLastError, library.cudaGetLastError
        self.explain = library.cudaGetErrorString
        self.explain.restype = ctypes.c_char_p
        self.address = ctypes.cast(self.peek, ctypes.c_void_p).value or 0
        self.is_set = truth_of(self.address)


def _runtime_of(path: str) -> Optional[_Runtime]:
    try:
        return _Runtime(path)
    except (OSError, AttributeError):  # Not loaded, no CUDA in it, or a static runtime.
        return None


def _torch_runtime() -> Optional[_Runtime]:
    # Through this library, since torchvision may load a second libcudart with a flag of its own.
    return _runtime_of(os.path.join(os.path.dirname(torch.__file__), "lib", "libc10_cuda.so"))


class Flag:
    """Test `is_set` or `may_be_set` for truth, then call `take`.

    `is_set` costs next to nothing, and is never true for a static runtime. `may_be_set` always is.
    """

    def __init__(self) -> None:
        self._simulated: Optional[Callable[[], List[str]]] = None
        self._always_look = False
        self.forget()

    def forget(self) -> None:
        self._torch: Optional[_Runtime] = None
        self._runtimes: List[_Runtime] = []
        self._libraries = -1
        self._bind()

    def simulate(self, texts: Optional[Callable[[], List[str]]], always_look: bool = False) -> None:
        """Add a flag of `testing`'s: `texts()` is the list of this thread's pending errors."""
        self._simulated, self._always_look = texts, always_look
        self._bind()

    def _bind(self) -> None:
        cheap: Any
        certain: Any
        if self._libraries < 0:
            cheap = certain = _Truth(self._has_just_started)
        else:
            cheap, certain = (self._torch.is_set,) * 2 if self._torch else (False, True)
        texts, always = self._simulated, self._always_look
        self.is_set: Any = _Truth(lambda: always or texts() or cheap) if texts else cheap
        self.may_be_set: Any = _Truth(lambda: texts() or certain) if texts else certain

    def _has_just_started(self) -> bool:
        if not torch.cuda._initialized or not _compat.cuda_started():
            return False  # Asking the runtime would start it.
        self._find_runtimes()
        return True

    def _find_runtimes(self) -> None:
        libraries = list(torch.ops.loaded_libraries)
        self._torch = _torch_runtime()
        found = filter(None, [self._torch, *map(_runtime_of, libraries)])
        self._runtimes = list({runtime.address: runtime for runtime in found}.values())
        self._libraries = len(libraries)
        self._bind()

    def may_be_set_anywhere(self) -> bool:
        """The same for every runtime, since an extension may bring its own."""
        if self.may_be_set or 0 <= self._libraries != len(torch.ops.loaded_libraries):
            return True
        return any([runtime.is_set for runtime in self._runtimes])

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
