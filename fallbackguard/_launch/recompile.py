"""A recompiled kernel: the refused kernel's own PTX, compiled with a cap on its registers."""

import contextlib
import functools
from typing import NamedTuple, Union

from . import driver, ptx
from .binary import Binary, Unreadable
from .extension import Extension, Launch
from .lambdas import HOST_MARK
from .ptx import CannotRelaunch

_FEWEST_REGISTERS = 32
_MOST_REGISTERS = 255


class Recompiled(NamedTuple):
    function: int  # The driver's handle.
    register_cap: int


def register_cap(threads: int) -> int:
    """Return the most registers that each of so many threads can have.

    Registers are handed out eight at a time, to four warps of 32 threads at a time.
    """
    rounded_threads = (threads + 127) // 128 * 128
    return min(_MOST_REGISTERS, driver.register_limit() // rounded_threads // 8 * 8)


@functools.lru_cache(maxsize=None)
def _source(extension: Extension, handle: int, capability: int) -> Union[ptx.Source, str]:
    """Return the kernel's PTX, or why there is none."""
    try:
        images, name = extension.images(), extension.mangled_name(handle)
        if not name and any(image.is_ptx for image in images):
            if extension.has_own_runtime:
                return "it was loaded where we could not see, and this driver forgets its name"
            return "the library was stripped of the kernel's name"
        similar = Binary(extension.path).names_with(HOST_MARK) if HOST_MARK in name else []
        compiled_for = extension.attributes(handle).compiled_for
        if not compiled_for:
            return "CUDA does not say which architecture it was compiled for"
        return ptx.find(images, name, capability, compiled_for, similar)
    except (CannotRelaunch, Unreadable) as reason:
        return str(reason)


@functools.lru_cache(maxsize=None)
def _module(context: object, text: str, cap: int) -> int:
    return driver.load(text, cap)


def source_of(launch: Launch) -> Union[ptx.Source, str]:
    """Return the PTX of a launch's kernel, or why there is none."""
    try:
        return _source(launch.extension, launch.handle, driver.capability())
    except driver.DriverError as error:
        return str(error)


def compile_for(launch: Launch, source: ptx.Source) -> Recompiled:
    """Compile the kernel to fit this launch's block.

    Raise `DriverError` if it never will, and `CannotRelaunch` if it only cannot be done now.
    """
    if driver.is_capturing(launch.stream):
        raise CannotRelaunch("it cannot be compiled while a CUDA graph is being captured")
    kernel = launch.kernel()
    cap = register_cap(kernel.threads)
    if kernel.registers:  # Given more registers than it had, a kernel often gets slower.
        cap = min(cap, max(kernel.registers, _FEWEST_REGISTERS))
    module = _module(driver.context(), source.module.text_for(source.name), cap)
    function = driver.function(module, source.name)
    # Launch bounds in the kernel's source outrank the cap.
    is_over = driver.function_attribute(function, driver.REGISTERS) > cap
    if is_over or driver.function_attribute(function, driver.MOST_THREADS) < kernel.threads:
        reason = f"it does not fit {kernel.threads} threads with {cap} registers either"
        raise driver.DriverError(reason)
    return Recompiled(function, cap)


def _copy_settings(launch: Launch, function: int) -> None:
    """Give a recompiled kernel the original's shared memory settings, which change at any time.

    CUDA cannot read back a kernel's cache or bank configuration, which only change its speed.
    """
    carve_out = launch.extension.attributes(launch.handle).carve_out
    with contextlib.suppress(driver.DriverError):  # The carve-out is a hint, which old GPUs lack.
        if carve_out != driver.function_attribute(function, driver.CARVE_OUT):
            driver.set_function_attribute(function, driver.CARVE_OUT, carve_out)
    size = launch.sizes[6]  # A kernel must ask for more than 48 kB, and its static memory counts.
    if size and size > driver.function_attribute(function, driver.DYNAMIC_SHARED_BYTES):
        driver.set_function_attribute(function, driver.DYNAMIC_SHARED_BYTES, size)


def launch_in_place_of(launch: Launch, kernel: Recompiled) -> None:
    """Launch a recompiled kernel with the refused launch's arguments, or raise `CannotRelaunch`."""
    try:
        _copy_settings(launch, kernel.function)
        driver.launch(kernel.function, launch.sizes, launch.stream, launch.words[5])
    except driver.DriverError as error:
        raise CannotRelaunch(str(error)) from None
