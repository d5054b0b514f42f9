"""The permanent cure that a record of the report gives for its op."""

from typing import Optional, Tuple

from .._launch import driver
from .._launch.failures import LAUNCH, Failure
from . import cures, rebuilds
from .environment import package_of, version_of
from .ops import COMPILED_MODULE, SCRIPT, Op

_FULL_BLOCK = 1024


def _limits(device: str) -> Tuple[int, int]:
    """Return the GPU's capability, and the registers that each thread of a full block may use."""
    if device.startswith("cuda"):
        try:
            return driver.capability(), driver.register_limit() // _FULL_BLOCK
        except driver.DriverError:
            pass
    return rebuilds.NANO, rebuilds.NANO_REGISTERS // _FULL_BLOCK


def _package(op: Optional[Op], failure: Failure) -> Optional[rebuilds.Package]:
    """Return the kernel's package. A guarded function does not tell, as it may call any package."""
    if failure.kernel is not None:
        name = failure.kernel.package
    elif op is None or "@" in op.qualified:
        return None
    elif op.qualified.startswith(("aten::", "prims::")):
        name = "torch"
    else:
        name = package_of(op.qualified)
    return rebuilds.Package(name, version_of(name))


def cure(op: Optional[Op], failure: Failure, device: str) -> str:
    """Say what would make the rescue needless, or "" if nothing failed or we cannot know."""
    if failure.kind == "oom":
        return cures.NEEDS_LESS_MEMORY
    if failure.kind == "launch_config" or failure.is_oversized:
        return cures.NEEDS_A_SMALLER_LAUNCH
    if failure.kind not in (LAUNCH, "no_kernel"):
        return ""
    if failure.kernel is None and op is not None and op.kind is SCRIPT:
        return cures.NEEDS_NO_FUSING
    if failure.kernel is None and op is not None and op.kind is COMPILED_MODULE:
        return cures.NEEDS_SMALLER_COMPILED_KERNELS
    package = _package(op, failure)
    capability, registers = _limits(device)
    if failure.kind == "no_kernel":
        return rebuilds.rebuild(package or rebuilds.Package("its kernel's package", ""), capability)
    if failure.kernel is not None and not failure.kernel.is_built_by_torch:
        return cures.for_other_kernel(failure.kernel.name, failure.kernel.package, registers)
    if package is None:
        return cures.for_unknown_kernel(registers)
    kernel = "the kernel" if failure.kernel is None else failure.kernel.name
    return rebuilds.make_it_fit(op.name if op else "", kernel, package, capability, registers)
