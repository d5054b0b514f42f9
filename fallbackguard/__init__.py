"""Rerun a PyTorch op on the CPU when its CUDA kernel cannot launch."""

from . import testing
from ._api import disable, enable, enabled, guard, report, reset
from ._model.errors import FallbackError

__version__ = "0.1.0"
__all__ = ["FallbackError", "disable", "enable", "enabled", "guard", "report", "reset", "testing"]
