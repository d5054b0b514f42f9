"""The calls to CUDA's driver that load a kernel from PTX and launch it.

Each function raises `DriverError` if the call fails, or if there is no driver.
"""

import contextlib
import ctypes
import functools
import sys
from typing import Optional, Sequence

_P = ctypes.c_void_p

# Values of CUdevice_attribute, from cuda.h.
THREADS_PER_BLOCK = 1
REGISTERS_PER_BLOCK = 12
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76

# Values of CUfunction_attribute.
MOST_THREADS = 0
SHARED_BYTES = 1
REGISTERS = 4
COMPILED_FOR = 5  # CU_FUNC_ATTRIBUTE_PTX_VERSION
DYNAMIC_SHARED_BYTES = 8
CARVE_OUT = 9

_JIT_MAX_REGISTERS = 0  # A value of CUjit_option.
PER_THREAD_STREAM = 2  # The handle that means the calling thread's own default stream.
_NO_COMPILER = 221  # CUDA_ERROR_JIT_COMPILER_NOT_FOUND
_INSTALL_THE_COMPILER = (
    "Install libnvidia-ptxjitcompiler.so.1, or mount it in the container. On a Jetson, the package "
    "nvidia-l4t-3d-core has it"
)


class DriverError(Exception):
    """The driver lacks a function, or the function returned an error."""


@functools.lru_cache(maxsize=None)
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    # The arguments are the function, the seven `sizes`, the stream, the kernel's own, and extras.
    library.cuLaunchKernel.argtypes = [_P] + [ctypes.c_uint] * 7 + [_P] * 3
    return library


def _call(name: str, *args: object) -> None:
    try:
        code = getattr(_library(), name)(*args)
    except (OSError, AttributeError):
        raise DriverError(f"the driver has no {name}") from None
    if code == _NO_COMPILER:
        raise DriverError(f"the driver's PTX compiler is missing. {_INSTALL_THE_COMPILER}")
    if code:
        raise DriverError(f"{name} gave error {code}")


def _get_int(name: str, *args: object) -> int:
    """Call a function that writes an int through its first argument, and return the int."""
    result = ctypes.c_int()
    _call(name, ctypes.byref(result), *args)
    return result.value


def _get_handle(name: str, *args: object) -> int:
    """Call a function that writes a pointer through its first argument, and return the pointer."""
    result = _P()
    _call(name, ctypes.byref(result), *args)
    return result.value or 0


def _get_name(name: str, handle: int) -> str:
    """Call a function that writes a handle's name through its first argument, and return that."""
    result = ctypes.c_char_p()
    _call(name, ctypes.byref(result), _P(handle))
    return (result.value or b"").decode()


def handle() -> int:
    """Return the driver's handle from dlopen. This loads the driver, and does not start it."""
    try:
        return _library()._handle
    except OSError:
        raise DriverError("there is no driver") from None


def address(name: str) -> Optional[int]:
    """Return the address of one of the driver's functions, if it has that one."""
    return ctypes.cast(getattr(_library(), name, 0), _P).value


def context() -> Optional[int]:
    """Return the calling thread's CUDA context, if it has one."""
    return _get_handle("cuCtxGetCurrent") or None


def device() -> int:
    """Return the index of the current context's GPU."""
    return _get_int("cuCtxGetDevice")


def device_or_first() -> int:
    """Return that index, or 0 on a thread that has no context."""
    with contextlib.suppress(DriverError):
        return device()
    return 0


def device_attribute(attribute: int, index: int) -> int:
    """Return one attribute, such as `THREADS_PER_BLOCK`, of the GPU with this index."""
    return _get_int("cuDeviceGetAttribute", attribute, index)


def gpu_name(index: int) -> str:
    """Return the name of the GPU with this index, or "" unless the driver has started."""
    name = ctypes.create_string_buffer(256)
    with contextlib.suppress(DriverError):
        _call("cuDeviceGetName", name, len(name), index)
    return name.value.decode(errors="replace")


def capability() -> int:
    """Return the current GPU's architecture, such as 53 for sm_53."""
    major = device_attribute(_CAPABILITY_MAJOR, device())
    minor = device_attribute(_CAPABILITY_MINOR, device())
    return 10 * major + minor


def register_limit() -> int:
    """How many registers one block may use on the current GPU."""
    return device_attribute(REGISTERS_PER_BLOCK, device())


def kernel_name(handle: int) -> str:
    """Return the mangled name of the kernel that a `CUkernel` handle stands for."""
    return _get_name("cuKernelGetName", handle)


def function_name(handle: int) -> str:
    """Return the mangled name of a `CUfunction`. Drivers before CUDA 12.3 cannot."""
    return _get_name("cuFuncGetName", handle)


def function_of(kernel: int) -> int:
    """Return the `CUfunction` of a `CUkernel`, in the current context."""
    return _get_handle("cuKernelGetFunction", _P(kernel))


def error_text(code: int) -> str:
    text = ctypes.c_char_p()
    _call("cuGetErrorString", code, ctypes.byref(text))
    return (text.value or b"").decode()


def is_capturing(stream: int) -> bool:
    """Whether the stream's launches are being recorded into a CUDA graph."""
    status = ctypes.c_int()
    _call("cuStreamIsCapturing", _P(stream), ctypes.byref(status))
    return bool(status.value)


def load(ptx: str, most_registers: int) -> int:
    """Compile PTX with a cap on each thread's registers, and return the module's handle."""
    options = (ctypes.c_int * 1)(_JIT_MAX_REGISTERS)
    values = (_P * 1)(most_registers)
    return _get_handle("cuModuleLoadDataEx", ptx.encode("latin-1"), len(options), options, values)


def function(module: int, name: str) -> int:
    """Return the handle of the kernel with this mangled name, in a module from `load`."""
    return _get_handle("cuModuleGetFunction", _P(module), name.encode())


def function_attribute(handle: int, attribute: int) -> int:
    """Return one attribute, such as `REGISTERS`, of a kernel from `function`."""
    return _get_int("cuFuncGetAttribute", attribute, _P(handle))


def set_function_attribute(handle: int, attribute: int, value: int) -> None:
    """Set one attribute, such as `DYNAMIC_SHARED_BYTES`, of a kernel from `function`."""
    _call("cuFuncSetAttribute", _P(handle), attribute, value)


def launch(handle: int, sizes: Sequence[int], stream: int, arguments: int) -> None:
    """Launch a kernel. `sizes` are the grid's three, the block's three and the shared memory's."""
    _call("cuLaunchKernel", handle, *sizes, stream, arguments, None)
