"""What a stored decision depends on: the GPU, and the software that brought the kernel."""

import functools
import sys
from typing import Dict, Optional

import torch

_PACKAGE_OF = {"pyg": "pyg_lib"}


def package_of(qualified: str) -> str:
    namespace = qualified.partition("::")[0]
    return _PACKAGE_OF.get(namespace, namespace)


def version_of(package: str) -> str:
    return str(getattr(sys.modules.get(package), "__version__", "unknown"))


@functools.lru_cache(maxsize=None)
def environment(qualified: str, device: Optional[torch.device]) -> Dict[str, str]:
    if device is not None and device.type != "cuda":
        gpu = f"simulated ({device.type})"
    else:
        gpu = torch.cuda.get_device_name(device) if torch.cuda.is_available() else "none"
    found = {"gpu": gpu, "torch": str(torch.__version__), "cuda": str(torch.version.cuda)}
    package = package_of(qualified)
    if package != "aten":
        found["extension"] = f"{package} {version_of(package)}"
    return found
