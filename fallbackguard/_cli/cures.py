"""The permanent cure for a kernel that the doctor found failing."""

import re
import signal
from typing import Any, Dict, Tuple

from .._model import failures
from .checkup import Finding

# torch_cluster 1.6.0 cut these kernels from 1024 threads a block to 256.
_SMALLER_IN_CLUSTER_1_6 = ("radius", "knn")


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
    """Return the package's major and minor version, or () if they are unknown."""
    text = facts["packages"].get(package, {}).get("version") or ""
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def cure(finding: Finding, facts: Dict[str, Any]) -> str:
    """Say how to change or rebuild the package so that the kernel launches."""
    if lacked_memory(finding):
        return "this says nothing about the kernel: free some memory, and run the doctor again"
    gpu = facts["gpu"] or {}  # Where a fact about the GPU is missing, a Jetson Nano's is used.
    package = finding["package"]
    capability = gpu.get("capability", 53)
    kind = failures.classify(finding["detail"]).kind
    is_old_cluster = package == "torch_cluster" and _version(package, facts) < (1, 6)
    rebuild = f'rebuild {package} with TORCH_CUDA_ARCH_LIST="{capability // 10}.{capability % 10}"'
    if is_old_cluster:  # The -arch flag in its setup.py makes torch ignore TORCH_CUDA_ARCH_LIST.
        rebuild = (
            f"change -arch=sm_35 to -arch=sm_{capability} in its setup.py, and rebuild {package}"
        )
    if kind == "no_kernel":
        return rebuild
    if finding["status"] == "error":
        return "no launch was refused, so a rebuild is unlikely to help: see the message above"

    registers = (gpu.get("registers_per_block") or 32768) // (gpu.get("threads_per_block") or 1024)
    edit = (
        f"give {finding['kernel']} __launch_bounds__ or fewer threads a block, or compile it with "
        f"-maxrregcount={registers}; then {rebuild}"
    )
    if is_old_cluster and finding["op"] in _SMALLER_IN_CLUSTER_1_6:
        upgrade = "upgrade to torch_cluster 1.6.0, which launches 256 threads and needs Python 3.7"
        return f"{upgrade}; or {edit}"
    return edit
