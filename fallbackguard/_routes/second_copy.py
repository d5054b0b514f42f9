"""A second copy of a refused kernel: compiled from its own PTX, with a cap on its registers."""

import functools
from typing import Hashable, Union

from .._cuda import driver, ptx
from .._cuda.binary import Binary, Unreadable
from .._cuda.extension import Extension, Launch
from .._cuda.lambdas import HOST_MARK
from .._cuda.ptx import Unfit
from .._state.decisions import Capped
from .._state.process import state

_FEWEST_REGISTERS = 32
_MOST_REGISTERS = 255


def register_cap(threads: int) -> int:
    """The most registers that each of so many threads can have.

    They are handed out eight at a time, to four warps of 32 threads at a time.
    """
    rounded_threads = (threads + 127) // 128 * 128
    return min(_MOST_REGISTERS, driver.register_limit() // rounded_threads // 8 * 8)


@functools.lru_cache(maxsize=None)
def _source(extension: Extension, handle: int, capability: int) -> Union[ptx.Source, str]:
    """The kernel's PTX, or why there is none."""
    try:
        images, name = extension.images(), extension.describe(handle)[0]
        if not name and any(image.is_ptx for image in images):
            return "the library was stripped of the kernel's name"
        similar = Binary(extension.path).names_with(HOST_MARK) if HOST_MARK in name else []
        return ptx.find(images, name, capability, similar)
    except (Unfit, Unreadable) as reason:
        return str(reason)


@functools.lru_cache(maxsize=None)
def _module(context: object, text: str, cap: int) -> int:
    return driver.load(text, cap)


def _key_of(refused: Launch) -> Hashable:
    return (driver.context(), refused.extension, refused.handle, refused.block)


def is_known(launch: Launch) -> bool:
    """Whether this launch has been refused before, and has its second copy."""
    known = state.decisions.capped
    return bool(known) and isinstance(known.get(_key_of(launch)), Capped)


def prepare(refused: Launch) -> Hashable:
    """A key for `launch`. It raises `Unfit` for all that can be known without compiling."""
    if not refused.is_plain:
        raise Unfit(f"it is launched with {refused.launcher}")
    try:
        key = _key_of(refused)
        found: object = state.decisions.capped.get(key)
        if found is None:
            if driver.is_capturing(refused.stream):
                raise Unfit("it cannot be compiled while a CUDA graph is being captured")
            found = _source(refused.extension, refused.handle, driver.capability())
    except driver.DriverError as error:
        raise Unfit(str(error)) from None
    if isinstance(found, str):
        raise Unfit(found)
    return key


def _compile(refused: Launch) -> Capped:
    source = _source(refused.extension, refused.handle, driver.capability())
    if isinstance(source, str):
        raise Unfit(source)
    kernel = refused.kernel()
    cap = register_cap(kernel.threads)
    if kernel.registers:  # With more room than it had, it would become another, often slower.
        cap = min(cap, max(kernel.registers, _FEWEST_REGISTERS))
    module = _module(driver.context(), source.module.text_for(source.name), cap)
    function = driver.function(module, source.name)
    # Launch bounds in the kernel's source outrank the cap.
    is_over = driver.function_attribute(function, driver.REGISTERS) > cap
    if is_over or driver.function_attribute(function, driver.MOST_THREADS) < kernel.threads:
        reason = f"it does not fit {kernel.threads} threads with {cap} registers either"
        raise driver.DriverError(reason)
    return Capped(function, cap)


def launch(refused: Launch, key: Hashable) -> int:
    """Launch a kernel that `prepare` has passed. It returns the cap, or raises `Unfit`."""
    known, sizes = state.decisions.capped, refused.sizes
    shared_bytes = sizes[6]
    try:
        capped = known.get(key)
        if not isinstance(capped, Capped):
            capped = known[key] = _compile(refused)
        if shared_bytes:  # A kernel must ask for more than 48 kB, and its static memory counts too.
            allowed = driver.function_attribute(capped.function, driver.DYNAMIC_SHARED_BYTES)
            if shared_bytes > allowed:
                driver.allow_shared_memory(capped.function, shared_bytes)
        driver.launch(capped.function, sizes, refused.stream, refused.words[5])
    except driver.DriverError as error:
        known.setdefault(key, str(error))
        raise Unfit(str(error)) from None
    return capped.cap
