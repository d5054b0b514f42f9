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
from .._cuda import driver
from .._cuda.binary import Binary, Image, Unreadable
from .._cuda.extension import may_be_an_extension, package_of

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
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.readline().strip("\0\n# ")
    return None


def _limits() -> Dict[str, Optional[int]]:
    try:
        return {name: driver.device_attribute(number, 0) for name, number in _LIMITS.items()}
    except driver.DriverError:
        return dict.fromkeys(_LIMITS)


def _built_for(images: List[Image]) -> Set[str]:
    return {f"{'compute' if image.is_ptx else 'sm'}_{image.architecture}" for image in images}


def architectures_in(path: str) -> Set[str]:
    try:
        return _built_for(Binary(path).images())
    except Unreadable:
        return set()


def _libraries() -> List[str]:
    """Those on Python's path, down to three folders deep."""
    folders = {os.path.realpath(entry) for entry in sys.path}
    patterns = [
        os.path.join(glob.escape(f), *["*"] * n, "*.so*") for f in folders for n in range(4)
    ]
    found = {os.path.realpath(path) for pattern in patterns for path in glob.glob(pattern)}
    return sorted(path for path in found if os.path.isfile(path) and may_be_an_extension(path))


def extensions(capability: Optional[int]) -> Iterator[Dict[str, Any]]:
    """Each library that has kernels. Its file is read, and it is not loaded."""
    for path in _libraries():
        with contextlib.suppress(Unreadable):
            images = Binary(path).images()
            if images:
                is_watched = bool(Binary(path).launchers())
                fits = [i for i in images if i.is_ptx and i.architecture <= (capability or 10**6)]
                yield {
                    "package": package_of(path),
                    "library": path,
                    "architectures": sorted(_built_for(images)),
                    "watched": is_watched,
                    "relaunched": is_watched and bool(fits),
                }


def _architectures(package: str, folder: str) -> List[str]:
    if package == "torch":
        return sorted(set(architectures()))
    libraries = glob.glob(os.path.join(glob.escape(folder), "*.so"))
    return sorted(set().union(*map(architectures_in, libraries)))


def fit(architectures: List[str], capability: int) -> str:
    numbers = {
        kind: [int(a.partition("_")[2]) for a in architectures if a.startswith(kind)]
        for kind in ("sm", "compute")
    }
    if capability in numbers["sm"]:
        return "built for this GPU"
    if any(number // 10 == capability // 10 and number < capability for number in numbers["sm"]):
        return "built for an earlier GPU of this family, whose limits may differ"
    if any(number <= capability for number in numbers["compute"]):
        return "not built for this GPU: its kernels are compiled from PTX at first use"
    return "NOT built for this GPU" if architectures else "built without CUDA"


def _package(name: str, capability: Optional[int]) -> Dict[str, Any]:
    try:
        module = importlib.import_module(name)
    except Exception as error:
        return {"version": None, "architectures": [], "fit": f"does not import: {error}"[:200]}
    built = _architectures(name, os.path.dirname(str(module.__file__)))
    verdict = fit(built, capability) if capability else None
    return {"version": str(module.__version__), "architectures": built, "fit": verdict}


def describe() -> Dict[str, Any]:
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
        "extensions": list(extensions(capability)),
    }
