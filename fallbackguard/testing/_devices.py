"""Which device the tests get."""

import functools

import torch

from .. import _compat
from .._state.ledger import warn


@functools.lru_cache(maxsize=None)
def choose() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if _compat.can_simulate_a_device:
        from ._simulated import DEVICE

        warn("simulated", f"There is no GPU: {DEVICE} is a simulated device.", device=str(DEVICE))
        return DEVICE
    _compat.cpu_is_accelerator = True
    warn("simulated", "There is no GPU: the CPU plays a simulated device.", device="cpu")
    return _compat.CPU
