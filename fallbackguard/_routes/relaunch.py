"""The route that launches the refused kernel after all: from its own PTX, with a register cap."""

import functools
from typing import Any, Dict, Tuple

from .._cuda import driver, ptx
from .._cuda.binary import Unreadable
from .._cuda.extension import Extension, Launch
from .._cuda.ptx import Unfit

_FREE_SHARED_BYTES = 48 * 1024  # A kernel must ask for more than this.
# By context, kernel and block size: the function and its cap, or why there is none.
_capped: Dict[Tuple[Any, ...], Any] = {}


def register_cap(threads: int) -> int:
    """Registers are handed out eight at a time, to four warps at a time."""
    return min(255, driver.register_limit() // (-(-threads // 128) * 128) // 8 * 8)


@functools.lru_cache(maxsize=None)
def _source(extension: Extension, handle: int, capability: int) -> Any:
    """A `ptx.Source`, or why there is none."""
    try:
        images, name = extension.images(), extension.describe(handle)[0]
        if images and not name:
            return "the library was stripped of the kernel's name"
        return ptx.find(images, name, capability)
    except (Unfit, Unreadable) as reason:
        return str(reason)


@functools.lru_cache(maxsize=None)
def _module(context: int, text: str, cap: int) -> int:
    return driver.load(text, cap)


def _key(launch: Launch) -> Tuple[Any, ...]:
    return (driver.context(), launch.handle, launch.sizes[3:6])


def require_fit(launch: Launch) -> None:
    """Raise `Unfit` for all that can be known without compiling."""
    if not launch.is_plain:
        raise Unfit(f"it is launched with {launch.launcher}")
    try:
        if driver.is_capturing(launch.stream):
            raise Unfit("a CUDA graph is being captured")
        found = _capped.get(_key(launch))
        found = found or _source(launch.extension, launch.handle, driver.capability())
    except driver.DriverError as error:
        raise Unfit(str(error)) from None
    if isinstance(found, str):
        raise Unfit(found)


def _compile(launch: Launch) -> Tuple[int, int]:
    source = _source(launch.extension, launch.handle, driver.capability())
    threads = launch.kernel().threads
    cap = register_cap(threads)
    function = driver.function(_module(driver.context(), source.module.text, cap), source.name)
    # Launch bounds in the kernel's source outrank the cap.
    is_over = driver.function_attribute(function, driver.REGISTERS) > cap
    if is_over or driver.function_attribute(function, driver.MOST_THREADS) < threads:
        raise driver.DriverError(f"it does not fit {threads} threads with {cap} registers either")
    return function, cap


def run(launch: Launch) -> int:
    """Launch a kernel that `require_fit` has passed. It returns the cap, or raises `Unfit`."""
    key, sizes = _key(launch), launch.sizes
    try:
        if key not in _capped:
            _capped[key] = _compile(launch)
        function, cap = _capped[key]
        if sizes[6] > _FREE_SHARED_BYTES // 2:  # The kernel's static memory counts too.
            if sizes[6] > driver.function_attribute(function, driver.DYNAMIC_SHARED_BYTES):
                driver.allow_shared_memory(function, sizes[6])
        driver.launch(function, sizes, launch.stream, launch.words[5])
    except driver.DriverError as error:
        _capped.setdefault(key, str(error))
        raise Unfit(str(error)) from None
    return cap
