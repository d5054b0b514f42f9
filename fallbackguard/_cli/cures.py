"""The permanent cure for a kernel that the doctor found failing."""

import re
import signal
from typing import Any, Dict, Tuple

from .._model import failures
from .checkup import Finding

# torch_cluster 1.6.0 cut these kernels from 1024 threads a block to 256.
_SMALLER_IN_CLUSTER_1_6 = ("radius", "knn")
# Before these versions, setup.py passes -arch=sm_35, which makes torch ignore TORCH_CUDA_ARCH_LIST.
_FIRST_WITHOUT_ARCH_FLAG = {"torch_cluster": (1, 6), "torch_spline_conv": (1, 2, 2)}


def lacked_memory(finding: Finding) -> bool:
    """Whether the probe probably failed for want of memory.

    Linux kills a process when memory runs out, and a board that swaps seems to hang.
    """
    detail: str = finding["detail"]
    if finding["status"] == "crashed":
        return detail.endswith(f"status {-signal.SIGKILL}") or detail.startswith("no answer")
    ran_out = re.search("out of memory|ALLOC_FAILED|allocate memory", detail, re.IGNORECASE)
    return bool(ran_out) or failures.classify(detail).kind == "oom"


def _version(package: str, facts: Dict[str, Any]) -> Tuple[int, ...]:
    """Return the first three numbers of the package's version, or () if it is unknown."""
    text = facts["packages"].get(package, {}).get("version") or ""
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def _rebuild(package: str, version: Tuple[int, ...], capability: int) -> str:
    """Say how to rebuild the package for this GPU, with the PTX that a relaunch needs."""
    if version < _FIRST_WITHOUT_ARCH_FLAG.get(package, ()):
        return f"change -arch=sm_35 to -arch=sm_{capability} in its setup.py, and rebuild {package}"
    architectures = f"{capability // 10}.{capability % 10}+PTX"
    return f'rebuild {package} with TORCH_CUDA_ARCH_LIST="{architectures}"'


def cure(finding: Finding, facts: Dict[str, Any]) -> str:
    """Say how to change or rebuild the package so that the kernel launches."""
    if lacked_memory(finding):
        return "this says nothing about the kernel: free some memory, and run the doctor again"
    gpu = facts["gpu"] or {}  # Where a fact about the GPU is missing, a Jetson Nano's is used.
    package = finding["package"]
    version = _version(package, facts)
    kind = failures.classify(finding["detail"]).kind
    rebuild = _rebuild(package, version, gpu.get("capability", 53))
    if kind == "no_kernel":
        return rebuild
    if finding["status"] == "error":
        return "no launch was refused, so a rebuild is unlikely to help: see the message above"

    registers = (gpu.get("registers_per_block") or 32768) // (gpu.get("threads_per_block") or 1024)
    edit = (
        f"give {finding['kernel']} __launch_bounds__ or fewer threads a block, or compile it with "
        f"-maxrregcount={registers}; then {rebuild}"
    )
    is_old_cluster = package == "torch_cluster" and version < (1, 6)
    if is_old_cluster and finding["op"] in _SMALLER_IN_CLUSTER_1_6:
        upgrade = "upgrade to torch_cluster 1.6.0, which launches 256 threads and needs Python 3.7"
        return f"{upgrade}; or {edit}"
    return edit
