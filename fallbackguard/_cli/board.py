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
from .._launch.binary import Binary, Image, Unreadable, runs_on
from .._launch.extension import may_be_an_extension, package_of

EXTENSIONS = (
    "torchvision",
    "torch_cluster",
    "torch_scatter",
    "torch_sparse",
    "pyg_lib",
    "torch_spline_conv",
)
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


def _built_for(images: List[Image]) -> Set[str]:
    """Name the images' architectures as nvcc does: `compute_53` for PTX, and `sm_53` for code."""
    names = set()
    for image in images:
        kind = "compute" if image.is_ptx else "sm"
        names.add(f"{kind}_{image.architecture}")
    return names


def architectures_in(path: str) -> Set[str]:
    """Return the architectures that a library has kernels for, or none if it is unreadable."""
    try:
        return _built_for(Binary(path).images())
    except Unreadable:
        return set()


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
    architectures = [image.architecture for image in images if image.is_ptx]
    if capability is None:
        return bool(architectures)
    return any(architecture <= capability for architecture in architectures)


def _heavy_kernels(images: List[Image], capability: int, limit: int) -> List[Dict[str, Any]]:
    """List the kernels whose registers rule out 1024 threads, or the fewer of their launch bounds.

    The counts are those of this GPU's machine code or, failing that, of the nearest.
    """
    built = {image.architecture for image in images if not image.is_ptx}
    nearest = min(
        built, key=lambda each: (not runs_on(each, capability), abs(each - capability)), default=0
    )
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
    for path in _libraries():
        with contextlib.suppress(Unreadable):
            images = Binary(path).images()
            if images:
                can_be_hooked = bool(Binary(path).launchers())
                yield {
                    "package": package_of(path),
                    "library": path,
                    "architectures": sorted(_built_for(images)),
                    "watched": can_be_hooked,
                    "relaunched": can_be_hooked and _has_ptx_for(images, capability),
                    "heavy_kernels": _heavy_kernels(
                        images, capability or NANO, limit or NANO_REGISTERS
                    ),
                }


def _architectures(package: str, folder: str) -> List[str]:
    """List the architectures that the package in this folder was built for."""
    if package == "torch":
        return sorted(set(architectures()))
    libraries = glob.glob(os.path.join(glob.escape(folder), "*.so"))
    return sorted(set().union(*map(architectures_in, libraries)))


def fit(architectures: List[str], capability: int) -> str:
    """Say in words how a build suits a GPU, whose capability is written as 53 for 5.3."""
    numbers = {
        kind: [int(a.partition("_")[2]) for a in architectures if a.startswith(kind)]
        for kind in ("sm", "compute")
    }
    if capability in numbers["sm"]:
        return "built for this GPU"
    if any(runs_on(number, capability) for number in numbers["sm"]):
        return "built for an earlier GPU of this family, whose limits may differ"
    if any(number <= capability for number in numbers["compute"]):
        return "not built for this GPU: its kernels are compiled from PTX at first use"
    return "NOT built for this GPU" if architectures else "built without CUDA"


def _package(name: str, capability: Optional[int]) -> Dict[str, Any]:
    """Import a package, and describe its version and how its build suits the GPU."""
    try:
        module = importlib.import_module(name)
    except Exception as error:
        return {"version": None, "architectures": [], "fit": f"does not import: {error}"[:200]}
    built = _architectures(name, os.path.dirname(str(module.__file__)))
    suitability = fit(built, capability) if capability else None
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
