"""The permanent cure for a kernel that fails, as the doctor and the report give it."""

import re
from typing import NamedTuple, Tuple

# torch_cluster 1.6.0 cut these kernels from 1024 threads a block to 256.
_SMALLER_IN_CLUSTER_1_6 = ("radius", "knn")
# From the first version until just before the second, setup.py passes -arch=sm_35. That makes torch
# ignore TORCH_CUDA_ARCH_LIST.
_HAS_ARCH_FLAG = {
    "torch_cluster": ((1, 5), (1, 6)),
    "torch_scatter": ((2, 0), (2, 0, 9)),
    "torch_sparse": ((0, 5), (0, 6, 12)),
    "torch_spline_conv": ((1, 2), (1, 2, 2)),
}
# A Jetson Nano's capability, and its registers for a block. We assume them for an unknown GPU.
NANO = 53
NANO_REGISTERS = 32768


class Package(NamedTuple):
    """The Python package that holds a kernel."""

    name: str
    version: str

    def is_before(self, version: Tuple[int, ...]) -> bool:
        """Return whether the package is known to be older than this version."""
        numbers = tuple(map(int, re.findall(r"\d+", self.version)[:3]))
        return bool(numbers) and numbers < version


def rebuild(package: Package, capability: int) -> str:
    """Say how to rebuild the package for this GPU, with the PTX that a relaunch needs."""
    name = package.name
    first, mended = _HAS_ARCH_FLAG.get(name, ((), ()))
    if package.is_before(mended) and not package.is_before(first):
        return f"change -arch=sm_35 to -arch=sm_{capability} in its setup.py, and rebuild {name}"
    architectures = f"{capability // 10}.{capability % 10}+PTX"
    return f'rebuild {name} with TORCH_CUDA_ARCH_LIST="{architectures}"'


def make_it_fit(op: str, kernel: str, package: Package, capability: int, registers: int) -> str:
    """Say how to change a refused kernel, of which a thread in a full block may use `registers`."""
    edit = (
        f"give {kernel} __launch_bounds__ or fewer threads a block, or compile it with "
        f"-maxrregcount={registers}; then {rebuild(package, capability)}"
    )
    is_old_cluster = package.name == "torch_cluster" and package.is_before((1, 6))
    if is_old_cluster and op in _SMALLER_IN_CLUSTER_1_6:
        upgrade = "upgrade to torch_cluster 1.6.0, which launches 256 threads and needs Python 3.7"
        return f"{upgrade}; or {edit}"
    return edit
