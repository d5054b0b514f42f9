"""Devices, and whether CUDA may be used."""

import functools
import re
from typing import Any, List

import torch

CPU = torch.device("cpu")
# Ops on any other type of device can be rescued.
HOST_TYPES = {"cpu", "meta"}

_C: Any = torch._C
_cuda: Any = torch.cuda


def is_accelerator(device: torch.device) -> bool:
    return device.type not in HOST_TYPES


def cuda_started() -> bool:
    """False in a forked child too, where CUDA cannot be used."""
    return _cuda._initialized and not getattr(_cuda, "_is_in_bad_fork", bool)()


def with_index(device: torch.device) -> torch.device:
    if device.index is not None or device.type == "cpu":
        return device
    return torch.device(device.type, torch.cuda.current_device() if device.type == "cuda" else 0)


@functools.lru_cache(maxsize=None)
def is_discrete_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and getattr(_cuda, "is_current_stream_capturing", bool)()


def architectures() -> List[str]:
    """What torch's own kernels were compiled for."""
    if hasattr(_C, "_cuda_getArchFlags"):
        return re.findall(r"(?:sm|compute)_\d+", _C._cuda_getArchFlags() or "")
    return re.findall(r"code=((?:sm|compute)_\d+)", torch.__config__.show())
