"""Which device the tests get."""

import functools

import torch

from .._compat import devices
from .._report.log import warn


@functools.lru_cache(maxsize=None)
def choose() -> torch.device:
    """Choose, once, a real GPU or else the best simulation that this torch allows."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if hasattr(getattr(getattr(torch, "library", None), "Library", None), "fallback"):
        from . import _simulated

        device = _simulated.install()
        warn("simulated", f"There is no GPU: {device} is a simulated device.", device=str(device))
        return device
    devices.HOST_TYPES.discard("cpu")
    warn("simulated", "There is no GPU: the CPU plays a simulated device.", device="cpu")
    return devices.CPU
