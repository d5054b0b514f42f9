"""The route that launches the refused kernel after all: from its own PTX, with a register cap."""

import functools
from typing import Any, Dict, Hashable, Tuple

from .._cuda import driver, ptx
from .._cuda.binary import Unreadable
from .._cuda.extension import Extension, Launch
from .._cuda.ptx import Unfit

_FREE_SHARED_BYTES = 48 * 1024  # A kernel must ask for more than this.
_FEWEST_REGISTERS = 32
# By context, kernel and block size: the function and its cap, or why there is none.
_capped: Dict[Hashable, Any] = {}


def register_cap(threads: int) -> int:
    """Registers are handed out eight at a time, to four warps at a time."""
    return min(255, driver.register_limit() // (-(-threads // 128) * 128) // 8 * 8)


@functools.lru_cache(maxsize=None)
def _source(extension: Extension, handle: int, capability: int) -> Any:
    """A `ptx.Source`, or why there is none."""
    try:
        images, name = extension.images(), extension.describe(handle)[0]
        if not name and any(image.is_ptx for image in images):
            return "the library was stripped of the kernel's name"
        return ptx.find(images, name, capability)
    except (Unfit, Unreadable) as reason:
        return str(reason)


@functools.lru_cache(maxsize=None)
def _module(context: int, text: str, cap: int) -> int:
    return driver.load(text, cap)


def prepare(launch: Launch) -> Hashable:
    """A key for `run`. It raises `Unfit` for all that can be known without compiling."""
    if not launch.is_plain:
        raise Unfit(f"it is launched with {launch.launcher}")
    try:
        if driver.is_capturing(launch.stream):
            raise Unfit("a CUDA graph is being captured")
        key = (driver.context(), launch.handle, launch.sizes[3:6])
        found = _capped.get(key) or _source(launch.extension, launch.handle, driver.capability())
    except driver.DriverError as error:
        raise Unfit(str(error)) from None
    if isinstance(found, str):
        raise Unfit(found)
    return key


def _compile(launch: Launch) -> Tuple[int, int]:
    source = _source(launch.extension, launch.handle, driver.capability())
    _, _, threads, wanted = launch.kernel()
    # Given more room than it had, the compiler would make another kernel, often a slower one.
    cap = min(register_cap(threads), max(wanted, _FEWEST_REGISTERS) if wanted else 255)
    function = driver.function(_module(driver.context(), source.module.text, cap), source.name)
    # Launch bounds in the kernel's source outrank the cap.
    is_over = driver.function_attribute(function, driver.REGISTERS) > cap
    if is_over or driver.function_attribute(function, driver.MOST_THREADS) < threads:
        raise driver.DriverError(f"it does not fit {threads} threads with {cap} registers either")
    return function, cap


def run(launch: Launch, key: Hashable) -> int:
    """Launch a kernel that `prepare` has passed. It returns the cap, or raises `Unfit`."""
    sizes = launch.sizes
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
