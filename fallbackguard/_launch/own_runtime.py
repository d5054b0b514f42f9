"""A library with a CUDA runtime of its own inside, which is nvcc's default.

Such a library imports no launcher. At its first use of CUDA, its runtime looks the driver's up, and
keeps their addresses in its variables. So we wrap the lookup, and swap any address that is there
already. If we relaunch a kernel, that runtime never hears of the refusal.
"""

import contextlib
import ctypes
import functools
from typing import List, Optional, Sequence

from . import driver
from .extension import Attributes, Extension, Launch
from .hook import BLOCKED, REFUSED, Frame, Hook, Shared, wrap_lookup
from .libraries import Slot, address_of
from .listener import Listener

# By the runtime's name for each launcher, the driver's.
_LAUNCHERS = {
    runtimes + suffix: drivers + suffix
    for runtimes, drivers in [
        ("cudaLaunchKernel", "cuLaunchKernel"),
        ("cudaLaunchCooperativeKernel", "cuLaunchCooperativeKernel"),
        ("cudaLaunchKernelExC", "cuLaunchKernelEx"),
    ]
    for suffix in ("", "_ptsz")
}
_LOOKUPS = ("cuGetProcAddress", "cuGetProcAddress_v2")
_Launcher = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 11)
_LOW_HALF = 0xFFFFFFFF


class OwnRuntime(Extension):
    """An extension whose runtime we cannot call, so that we ask the driver instead."""

    has_own_runtime = True

    def words_of(self, launcher: str, given: Sequence[int]) -> List[int]:
        """Put the driver's arguments in the runtime's order, with its `extra` at the end."""
        if "ExC" in launcher:
            return list(given)
        kernel, *sizes, stream, arguments, extra = given
        x, y, z, width, height, depth, shared = (size & _LOW_HALF for size in sizes)
        return [
            kernel,
            x | y << 32,
            z,
            width | height << 32,
            depth,
            arguments,
            shared,
            stream,
            extra,
        ]

    def launch(self, launcher: str, words: Sequence[int]) -> int:
        if "ExC" not in launcher:
            words = [
                words[0],
                *Launch(self, launcher, list(words)).sizes,
                words[7],
                words[5],
                words[8],
            ]
        code: int = _Launcher(driver.address(_LAUNCHERS[launcher]) or 0)(*words)
        return code

    def error_text(self, code: int) -> str:
        text = "too many resources requested for launch" if code in REFUSED else f"code {code}"
        with contextlib.suppress(driver.DriverError):
            text = driver.error_text(code) or text
        return f"CUDA error: {text}"

    def clear_error(self) -> None:
        pass

    def peek_at_error(self) -> int:
        return 0

    def device(self) -> int:
        return driver.device_or_first()

    def attributes(self, kernel: int) -> Attributes:
        found = Attributes()
        with contextlib.suppress(driver.DriverError):
            read = functools.partial(driver.function_attribute, _function(kernel))
            found.most_threads, found.registers = read(driver.MOST_THREADS), read(driver.REGISTERS)
            found.shared_bytes = read(driver.SHARED_BYTES)
            found.compiled_for, found.carve_out = read(driver.COMPILED_FOR), read(driver.CARVE_OUT)
        return found

    def _name_of(self, kernel: int) -> str:
        with contextlib.suppress(driver.DriverError):
            return driver.function_name(_function(kernel))
        return ""

    def hook(self, listener: Listener) -> None:
        """Send the library's launches through hooks, for good, or raise OSError."""
        try:
            handle = driver.handle()
        except driver.DriverError:
            return  # With no driver, nothing is launched.
        ours = {}  # By the address of the driver's function.
        for launcher, name in _LAUNCHERS.items():
            real = driver.address(name)
            if real is not None:
                on_launch = functools.partial(listener.on_launch, self, launcher)
                on_own_thread = functools.partial(listener.on_own_thread, self, launcher)
                ours[real] = Hook(real, on_launch, on_own_thread).address
        getter = driver.address("cuModuleGetFunction")
        if getter is not None and driver.address("cuFuncGetName") is None:
            note = functools.partial(self._note_name, getter)
            ours[getter] = Hook(getter, note, lambda *_: None, Shared(is_blocking=True)).address

        lookups = list(filter(None, map(driver.address, _LOOKUPS)))
        pairs = (ctypes.c_uint64 * (2 * (len(ours) + len(lookups) + 1)))()
        ours.update({real: wrap_lookup(real, 0, pairs) for real in lookups})
        pairs[: 2 * len(ours)] = [address for pair in ours.items() for address in pair]
        dlsym = wrap_lookup(address_of("dlsym") or 0, handle, pairs)
        for name, place in self._library.imports():
            if name == "dlsym":
                Slot(place).point_at(dlsym)
        for real, address in ours.items():
            for place in list(self._library.places_of(real)):
                Slot(place).point_at(address)

    def _note_name(self, getter: int, frame: Frame, interrupt: Optional[BaseException]) -> int:
        """Call `cuModuleGetFunction(&kernel, module, name)`. An old driver forgets the name."""
        code: int = _Launcher(getter)(*frame.words) if frame.code == BLOCKED else frame.code
        if not code:
            kernel = ctypes.c_uint64.from_address(frame.words[0]).value
            self._names[kernel] = ctypes.string_at(frame.words[2]).decode("latin-1")
        return code


def _function(kernel: int) -> int:
    """Return the `CUfunction` for a launch's handle, which from CUDA 12 may be a `CUkernel`."""
    try:
        driver.function_attribute(kernel, driver.REGISTERS)
    except driver.DriverError:
        return driver.function_of(kernel)
    return kernel
