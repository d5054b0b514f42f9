"""The calls to CUDA's driver that load a kernel from PTX and launch it."""

import ctypes
import functools
from typing import Any, Optional, Sequence

_P = ctypes.c_void_p
THREADS_PER_BLOCK, REGISTERS_PER_BLOCK, _MAJOR, _MINOR = 1, 12, 75, 76  # Of a device.
MOST_THREADS, REGISTERS, DYNAMIC_SHARED_BYTES = 0, 4, 8  # Of a function.
_JIT_MAX_REGISTERS = 0
PER_THREAD_STREAM = 2


class DriverError(Exception):
    pass


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuLaunchKernel.argtypes = [_P] + [ctypes.c_uint] * 7 + [_P] * 3
    return library


def _call(name: str, *args: Any) -> None:
    try:
        code = getattr(_library(), name)(*args)
    except (OSError, AttributeError):
        raise DriverError(f"the driver has no {name}") from None
    if code:
        raise DriverError(f"{name} gave error {code}")


def _get(kind: Any, name: str, *args: Any) -> Any:
    value = kind()
    _call(name, ctypes.byref(value), *args)
    return value.value


def context() -> Optional[int]:
    return _get(_P, "cuCtxGetCurrent")


def device() -> int:
    return _get(ctypes.c_int, "cuCtxGetDevice")


def device_attribute(attribute: int, index: int) -> int:
    return _get(ctypes.c_int, "cuDeviceGetAttribute", attribute, index)


def capability() -> int:
    return 10 * device_attribute(_MAJOR, device()) + device_attribute(_MINOR, device())


def register_limit() -> int:
    return device_attribute(REGISTERS_PER_BLOCK, device())


def kernel_name(handle: int) -> str:
    return _get(ctypes.c_char_p, "cuKernelGetName", _P(handle)).decode()


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    _call("cuStreamIsCapturing", _P(stream), ctypes.byref(status))
    return bool(status.value)


def load(ptx: str, most_registers: int) -> int:
    options, values = (ctypes.c_int * 1)(_JIT_MAX_REGISTERS), (_P * 1)(most_registers)
    return _get(_P, "cuModuleLoadDataEx", ptx.encode("latin-1"), 1, options, values)


def function(module: int, name: str) -> int:
    return _get(_P, "cuModuleGetFunction", _P(module), name.encode())


def function_attribute(handle: int, attribute: int) -> int:
    return _get(ctypes.c_int, "cuFuncGetAttribute", attribute, _P(handle))


def allow_shared_memory(handle: int, size: int) -> None:
    _call("cuFuncSetAttribute", _P(handle), DYNAMIC_SHARED_BYTES, size)


def launch(handle: int, sizes: Sequence[int], stream: int, arguments: int) -> None:
    """`sizes` are the grid's, the block's and the shared memory's."""
    _call("cuLaunchKernel", handle, *sizes, stream, arguments, None)
