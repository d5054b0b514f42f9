"""A loaded library that launches kernels, and one launch of it."""

import contextlib
import ctypes
import os
import re
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

import torch

from .._model.failures import Kernel
from . import driver, ptx
from .binary import LAUNCHERS, Binary, Image, Unreadable, images
from .libraries import Library, address_of, permissions, symbol_at

_TORCH = os.path.realpath(os.path.dirname(torch.__file__)) + os.sep
# These raise their own errors.
_FRAMEWORKS = ("cupy", "cupy_backends", "mxnet", "tensorflow", "jaxlib", "onnxruntime", "triton")
_NOT_EXTENSIONS = re.compile(
    r"-packages/(nvidia|jax_plugins)/|^/usr/local/cuda[^/]*/"
    r"|/lib(cu(da|dart|blas|blasLt|dnn(_\w+)?|fftw?|rand|solver(Mg)?|sparse(Lt)?|pti|file|tensor)"
    r"|nccl|npp[a-z]+|nv(rtc|infer(_\w+)?|jpeg|shmem_\w+|JitLink|idia-[\w-]+)|magma|mxnet"
    r"|torch(_cuda\w*|_cpu|_python)?|c10(_cuda)?|caffe2\w*)([-.][0-9a-f]{8})?\.so[^/]*$"
)
_ENDS_THE_PROCESS = {"exit", "_exit", "_Exit", "quick_exit", "abort", "__assert_fail"}
_LOW = 0xFFFFFFFF
_P = ctypes.c_void_p


def may_be_an_extension(path: str) -> bool:
    is_torchs = os.path.realpath(path).startswith(_TORCH)
    return not (is_torchs or _NOT_EXTENSIONS.search(path) or package_of(path) in _FRAMEWORKS)


def package_of(path: str) -> str:
    """The Python package that holds a library or, if there is none, the file's own name."""
    folder, name = os.path.split(os.path.abspath(path))
    while os.path.exists(os.path.join(folder, "__init__.py")) and folder != os.sep:
        folder, name = os.path.split(folder)
    return name.partition(".")[0]


class _Attributes(ctypes.Structure):
    """cudaFuncAttributes, with room for what later versions add."""

    _fields_ = [("_", ctypes.c_char * 28), ("registers", ctypes.c_int), ("__", ctypes.c_char * 480)]


class Extension:
    def __init__(self, library: Library) -> None:
        self.path, self.package = os.path.abspath(library.path), package_of(library.path)
        self.file = os.path.basename(self.path)
        self._library = self._runtime = library
        imports = list(library.imports())
        self.launchers = [(name, slot) for name, slot in imports if name in LAUNCHERS]
        self.may_exit = any(name in _ENDS_THE_PROCESS for name, _ in imports)
        self.is_module = b"PyInit_" in library.names()
        for name, slot in imports:
            if name == "__cudaRegisterFatBinary":  # It was called on loading, so it is bound.
                home = symbol_at(_P.from_address(slot).value or 0)[0]
                self._runtime = Library.if_loaded(home) or library
        self._functions: Dict[str, Any] = {}
        self._kernels: Dict[int, Tuple[str, int]] = {0: ("", 0)}
        self._images: Optional[List[Image]] = None

    def address(self, name: str) -> int:
        """What the loader would bind the name to. A slot that is not bound yet cannot tell."""
        shared, own = address_of(name), address_of(name, self._runtime)
        # The process's global names may hold another version's runtime, or a preloaded wrapper.
        if shared and "libcudart" not in os.path.basename(symbol_at(shared)[0]):
            return shared
        if not (own or shared):
            raise OSError(f"{name} was not found")
        return own or shared or 0

    def _call(self, name: str, *args: Any, gives: Any = ctypes.c_int) -> Any:
        if name not in self._functions:
            self._functions[name] = ctypes.CFUNCTYPE(gives)(self.address(name))
        return self._functions[name](*args)

    def error_text(self, code: int) -> str:
        text = self._call("cudaGetErrorString", code, gives=ctypes.c_char_p)
        return f"CUDA error: {text.decode()}"

    def clear_error(self) -> None:
        self._call("cudaGetLastError")

    def is_in_parallel_region(self) -> bool:
        """OpenMP ends the process if an exception leaves one. torch may bring a second OpenMP."""
        levels = filter(None, (address_of("omp_get_level", home) for home in (None, self._library)))
        return any(ctypes.CFUNCTYPE(ctypes.c_int)(level)() for level in levels)

    def describe(self, kernel: int) -> Tuple[str, int]:
        """The kernel's mangled name or "", and the registers that it wants or 0."""
        if kernel not in self._kernels:
            attributes = _Attributes()
            with contextlib.suppress(OSError):
                self._call("cudaFuncGetAttributes", ctypes.byref(attributes), _P(kernel))
            self._kernels[kernel] = (self._name_of(kernel), attributes.registers)
        return self._kernels[kernel]

    def _name_of(self, kernel: int) -> str:
        path, exported = symbol_at(kernel)
        with contextlib.suppress(driver.DriverError):
            if not path:  # From CUDA 13 it is the driver's handle, and no function of the host's.
                return driver.kernel_name(kernel)
        if exported:
            return exported.decode()
        with contextlib.suppress(OSError):  # From CUDA 12.3.
            name = ctypes.c_char_p()
            if not self._call("cudaFuncGetName", ctypes.byref(name), _P(kernel)) and name.value:
                return name.value.decode()
        with contextlib.suppress(Unreadable):
            self.images()  # It raises if the file is no longer the one that was loaded.
            return Binary(self.path).function_at(kernel - self._library.base) or ""
        return ""

    def images(self) -> List[Image]:
        if self._images is None:
            offset, data = Binary(self.path).kernel_section() or (0, b"")
            start = self._library.base + offset
            is_mapped = "r" in permissions(start, len(data))
            if data and not (is_mapped and ctypes.string_at(start, len(data)) == data):
                raise Unreadable("its file has changed since it was loaded")
            self._images = list(images(data))
        return self._images

    def has_ptx(self) -> bool:
        try:
            return any(image.is_ptx for image in self.images())
        except Unreadable:
            self._images = []
            return False


class Launch(NamedTuple):
    extension: Extension
    launcher: str
    words: List[int]  # Its arguments. A `dim3` takes two.

    @property
    def handle(self) -> int:
        return self.words[LAUNCHERS[self.launcher]]

    @property
    def is_plain(self) -> bool:
        """Whether it has no settings but a grid, a block, shared memory and a stream."""
        return "Cooperative" not in self.launcher and "ExC" not in self.launcher

    @property
    def sizes(self) -> Tuple[int, ...]:
        _, grid, depth, block, layers, _, shared, _ = self.words
        blocks = (grid & _LOW, grid >> 32, depth & _LOW)
        return (*blocks, block & _LOW, block >> 32, layers & _LOW, shared)

    @property
    def stream(self) -> int:
        return self.words[7] or driver.PER_THREAD_STREAM * self.launcher.endswith("_ptsz")

    def kernel(self) -> Kernel:
        mangled, registers = self.extension.describe(self.handle)
        width, height, depth = self.sizes[3:6] if "ExC" not in self.launcher else (0, 0, 0)
        return Kernel(
            name=ptx.short_name(mangled) if mangled else "unnamed_kernel",
            library=self.extension.path,
            threads=width * height * depth,
            registers=registers,
        )
