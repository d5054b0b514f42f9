"""The permanent cure for a kernel that the doctor found failing."""

import re
from typing import Any, Dict

from .._core import rebuilds
from .._launch import failures
from .checkup import Finding

_SIGKILL = 9  # Windows has no such name.


def lacked_memory(finding: Finding) -> bool:
    """Whether the probe probably failed for want of memory.

    Linux kills a process when memory runs out, and a board that swaps seems to hang.
    """
    detail: str = finding["detail"]
    if finding["status"] == "crashed":
        return detail.endswith(f"status {-_SIGKILL}") or detail.startswith("no answer")
    ran_out = re.search("out of memory|ALLOC_FAILED|allocate memory", detail, re.IGNORECASE)
    return bool(ran_out) or failures.classify(detail).kind == "oom"


def cure(finding: Finding, facts: Dict[str, Any]) -> str:
    """Say how to change or rebuild the package so that the kernel launches."""
    if lacked_memory(finding):
        return "this says nothing about the kernel: free some memory, and run the doctor again"
    gpu = facts["gpu"] or {}  # Where a fact about the GPU is missing, a Jetson Nano's is used.
    name, capability = finding["package"], gpu.get("capability", rebuilds.NANO)
    package = rebuilds.Package(name, facts["packages"].get(name, {}).get("version") or "")
    if failures.classify(finding["detail"]).kind == "no_kernel":
        return rebuilds.rebuild(package, capability)
    if finding["status"] == "error":
        return "no launch was refused, so a rebuild is unlikely to help: see the message above"
    for_block = gpu.get("registers_per_block") or rebuilds.NANO_REGISTERS
    registers = for_block // (gpu.get("threads_per_block") or 1024)
    return rebuilds.make_it_fit(finding["op"], finding["kernel"], package, capability, registers)
