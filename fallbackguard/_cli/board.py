"""Facts about the board, and about what its software was built for."""

import contextlib
import ctypes
import glob
import importlib
import importlib.util
import mmap
import os
import platform
import struct
from typing import Any, Dict, List, Optional, Set

import torch

from .. import __version__
from .._compat.devices import architectures

EXTENSIONS = ("torchvision", "torch_cluster", "torch_scatter", "torch_sparse", "pyg_lib")
_LIMITS = {"threads_per_block": 1, "registers_per_block": 12}  # CUdevice_attribute numbers.
_FATBIN = struct.pack("<IHH", 0xBA55ED50, 1, 16)


def _first_line(path: str) -> Optional[str]:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.readline().strip("\0\n# ")
    return None


def _limits() -> Dict[str, Optional[int]]:
    driver, found = ctypes.CDLL("libcuda.so.1"), {}
    for name, attribute in _LIMITS.items():
        value = ctypes.c_int()
        failed = driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, 0)
        found[name] = None if failed else value.value
    return found


def architectures_in(path: str) -> Set[str]:
    """From the headers of the fat binaries in a shared library."""
    found = set()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(_FATBIN)
        while start >= 0:
            with contextlib.suppress(struct.error):
                at = start + 16
                end = at + struct.unpack_from("<Q", data, start + 8)[0]
                while at < end:
                    kind, _, header, size, architecture = struct.unpack_from("<HHIQ12xI", data, at)
                    if kind not in (1, 2) or not header:
                        break
                    found.add(f"{'compute' if kind == 1 else 'sm'}_{architecture}")
                    at += header + size
            start = data.find(_FATBIN, start + 16)
    return found


def _architectures(package: str, folder: str) -> List[str]:
    if package == "torch":
        return sorted(set(architectures()))
    libraries = filter(os.path.getsize, glob.glob(os.path.join(glob.escape(folder), "*.so")))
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
    return {
        "board": _first_line("/proc/device-tree/model") or platform.machine(),
        "l4t": _first_line("/etc/nv_tegra_release"),
        "gpu": gpu,
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        "fallbackguard": __version__,
        "packages": {name: _package(name, gpu and gpu["capability"]) for name in installed},  # type: ignore[arg-type]
    }
