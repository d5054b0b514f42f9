"""The GPU and the software: what a stored decision depends on, and what a report is from."""

import contextlib
import functools
import platform
import sys
from typing import Dict, Iterable

import torch

from .._compat.devices import cuda_started
from .._report.report import Origin, origin_here
from .decisions import NO_DEVICE

_PACKAGE_OF = {"pyg": "pyg_lib"}  # The op namespaces that are not named after their packages.


def package_of(qualified: str) -> str:
    """Return the package that provides an op, from a name such as "torch_cluster::radius"."""
    namespace = qualified.partition("::")[0]
    return _PACKAGE_OF.get(namespace, namespace)


def version_of(package: str) -> str:
    """Return the version of a package that has been imported, or "unknown"."""
    return str(getattr(sys.modules.get(package), "__version__", "unknown"))


@functools.lru_cache(maxsize=None)
def environment(qualified: str, device: str) -> Dict[str, str]:
    """Return the "environment" of a decision about this op. The dict is shared: don't change it."""
    if device != NO_DEVICE and not device.startswith("cuda"):
        gpu = f"simulated ({torch.device(device).type})"
    elif torch.cuda.is_available():
        gpu = torch.cuda.get_device_name(None if device == NO_DEVICE else torch.device(device))
    else:
        gpu = "none"
    found = {"gpu": gpu, "torch": str(torch.__version__), "cuda": str(torch.version.cuda)}
    package = package_of(qualified)
    if package != "aten":
        found["extension"] = f"{package} {version_of(package)}"
    return found


def running_gpu() -> str:
    """Return the name of the current GPU, once CUDA has started, or "" if CUDA cannot tell."""
    with contextlib.suppress(Exception):
        return torch.cuda.get_device_name()
    return ""


def origin_of(ops: Iterable[str], is_guarded: bool) -> Origin:
    """Return the origin of a report on the ops with these qualified names. CUDA is not started."""
    gpu = running_gpu() if cuda_started() else ""
    versions = {
        "fallbackguard": version_of("fallbackguard"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "",
    }
    for op in ops:
        package = package_of(op)
        if version_of(package) != "unknown":
            versions[package] = version_of(package)
    return origin_here(is_guarded, gpu, versions)
