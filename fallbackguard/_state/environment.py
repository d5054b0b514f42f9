"""What a stored decision depends on: the GPU, and the software that brought the kernel."""

import functools
import sys
from typing import Dict, Optional

import torch

_PACKAGE_OF = {"pyg": "pyg_lib"}  # The op namespaces that are not named after their packages.


def package_of(qualified: str) -> str:
    """The package that provides an op, from a name such as "torch_cluster::radius"."""
    namespace = qualified.partition("::")[0]
    return _PACKAGE_OF.get(namespace, namespace)


def version_of(package: str) -> str:
    """The version of a package that has been imported, or "unknown"."""
    return str(getattr(sys.modules.get(package), "__version__", "unknown"))


@functools.lru_cache(maxsize=None)
def environment(qualified: str, device: Optional[torch.device]) -> Dict[str, str]:
    """The "environment" of a decision about this op. The result is shared, so do not change it."""
    if device is not None and device.type != "cuda":
        gpu = f"simulated ({device.type})"
    elif torch.cuda.is_available():
        gpu = torch.cuda.get_device_name(device)
    else:
        gpu = "none"
    found = {"gpu": gpu, "torch": str(torch.__version__), "cuda": str(torch.version.cuda)}
    package = package_of(qualified)
    if package != "aten":
        found["extension"] = f"{package} {version_of(package)}"
    return found
