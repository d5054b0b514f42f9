"""Facts about the board, and about what its software was built for."""

import contextlib
import glob
import importlib
import importlib.util
import os
import platform
import sys
from typing import Any, Dict, Iterator, List, Optional, Set

import torch

from .. import __version__
from .._compat.devices import architectures
from .._core.rebuilds import NANO, NANO_REGISTERS
from .._launch import driver, ptx, registers
from .._launch.binary import Binary, Image, Unreadable, architecture_of, runs_on
from .._launch.extension import may_be_an_extension, package_of

EXTENSIONS = (
    "torchvision",
    "torch_cluster",
    "torch_scatter",
    "torch_sparse",
    "pyg_lib",
    "torch_spline_conv",
)
_ORIN = 87
_LIMITS = {
    "threads_per_block": driver.THREADS_PER_BLOCK,
    "registers_per_block": driver.REGISTERS_PER_BLOCK,
}


def _first_line(path: str) -> Optional[str]:
    """Return the file's first line, or None if the file cannot be read."""
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.readline().strip("\0\n# ")
    return None


def _limits() -> Dict[str, Optional[int]]:
    """Return the first GPU's limits for a block. Each is None if the driver does not answer."""
    try:
        return {name: driver.device_attribute(number, 0) for name, number in _LIMITS.items()}
    except driver.DriverError:
        return dict.fromkeys(_LIMITS)


def architectures_in(path: str) -> Set[str]:
    """Return the targets that a library has kernels for, or raise `Unreadable`."""
    return {image.target for image in Binary(path).images()}


def _libraries() -> List[str]:
    """List the libraries on Python's path that may be extensions, down to three folders deep."""
    folders = {os.path.realpath(entry) for entry in sys.path}
    found: Set[str] = set()
    for folder in folders:
        for pattern in ("*.so*", "*/*.so*", "*/*/*.so*", "*/*/*/*.so*"):
            paths = glob.glob(os.path.join(glob.escape(folder), pattern))
            found.update(map(os.path.realpath, paths))
    return sorted(path for path in found if os.path.isfile(path) and may_be_an_extension(path))


def _has_ptx_for(images: List[Image], capability: Optional[int]) -> bool:
    """Whether any image is PTX that such a GPU can compile. With no GPU, any PTX counts."""
    targets = [image.target for image in images if image.is_ptx]
    return any(capability is None or runs_on(target, capability) for target in targets)


def _heavy_kernels(images: List[Image], capability: int, limit: int) -> List[Dict[str, Any]]:
    """List the kernels whose registers rule out 1024 threads, or the fewer of their launch bounds.

    The counts are those of this GPU's machine code or, failing that, of the nearest.
    """
    ranked = [
        (
            not runs_on(each.target, capability),
            abs(each.architecture - capability),
            each.architecture,
        )
        for each in images
        if not each.is_ptx
    ]
    nearest = min(ranked)[-1] if ranked else 0
    counts: Dict[str, int] = {}  # For each template, the heaviest of its forms.
    with contextlib.suppress(Unreadable):
        for mangled, needs in registers.needs_of(images, nearest).items():
            if registers.most_threads(needs.registers, limit) < (needs.bound or 1024):
                name = ptx.short_name(mangled)
                counts[name] = max(needs.registers, counts.get(name, 0))
    return [
        {
            "kernel": name,
            "registers": count,
            "most_threads": registers.most_threads(count, limit),
            "architecture": f"sm_{nearest}",
        }
        for name, count in sorted(counts.items())
    ]


def extensions(capability: Optional[int], limit: Optional[int] = None) -> Iterator[Dict[str, Any]]:
    """Describe each library that has kernels. The library's file is read, but not loaded.

    `limit` is the registers that a block may have. With no GPU, the heavy kernels are a Nano's.
    """
    can_be_hooked = sys.platform == "linux"
    for path in _libraries():
        try:
            if not Binary(path).has_kernels():
                continue
        except Unreadable:
            continue
        images: List[Image] = []
        with contextlib.suppress(Unreadable):
            images = Binary(path).images()
        yield {
            "package": package_of(path),
            "library": path,
            "architectures": sorted({image.target for image in images}),
            "watched": can_be_hooked,
            "relaunched": can_be_hooked and _has_ptx_for(images, capability),
            "heavy_kernels": _heavy_kernels(images, capability or NANO, limit or NANO_REGISTERS),
        }


def _architectures(package: str, folder: str) -> List[str]:
    """List the architectures that the package in this folder was built for."""
    if package == "torch":
        return sorted(set(architectures()))
    libraries = glob.glob(os.path.join(glob.escape(folder), "*.so"))
    return sorted(set().union(*map(architectures_in, libraries)))


def fit(architectures: List[str], capability: int) -> str:
    """Say in words how a build suits a GPU, whose capability is written as 53 for 5.3."""
    usable = [target for target in architectures if runs_on(target, capability)]
    machine_code = [architecture_of(target) for target in usable if target.startswith("sm")]
    if capability in machine_code:
        return "built for this GPU"
    if machine_code:
        return "built for an earlier GPU of this family, whose limits may differ"
    if capability == _ORIN and {"sm_80", "sm_86"}.intersection(architectures):
        return "built for a desktop GPU, whose machine code an Orin may reject before CUDA 13.2"
    if usable:
        return "not built for this GPU: its kernels are compiled from PTX at first use"
    return "NOT built for this GPU" if architectures else "built without CUDA"


def _package(name: str, capability: Optional[int]) -> Dict[str, Any]:
    """Import a package, and describe its version and how its build suits the GPU."""
    try:
        module = importlib.import_module(name)
    except Exception as error:
        return {"version": None, "architectures": [], "fit": f"does not import: {error}"[:200]}
    try:
        built = _architectures(name, os.path.dirname(str(module.__file__)))
        suitability = fit(built, capability) if capability else None
    except Unreadable as reason:
        built, suitability = [], f"its architectures are unknown, since {reason}"
    return {"version": str(module.__version__), "architectures": built, "fit": suitability}


def describe() -> Dict[str, Any]:
    """Gather the facts that the doctor prints, in the form that `--json` gives them.

    Gathering starts CUDA, after which a forked child cannot use the GPU.
    """
    gpu: Optional[Dict[str, Any]] = None
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        gpu = {"name": card.name, "capability": card.major * 10 + card.minor, **_limits()}
        gpu.update(memory_mb=card.total_memory // 2**20, integrated=bool(card.is_integrated))
    installed = ["torch"] + [name for name in EXTENSIONS if importlib.util.find_spec(name)]
    capability = gpu["capability"] if gpu else None
    return {
        "board": _first_line("/proc/device-tree/model") or platform.machine(),
        "l4t": _first_line("/etc/nv_tegra_release"),
        "gpu": gpu,
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        "fallbackguard": __version__,
        "packages": {name: _package(name, capability) for name in installed},
        "extensions": list(extensions(capability, gpu["registers_per_block"] if gpu else None)),
    }
