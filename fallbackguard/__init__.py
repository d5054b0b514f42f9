"""Rerun a PyTorch op on the CPU when its CUDA kernel cannot launch."""

from . import testing
from ._api import disable, enable, enabled, guard, report, reset
from ._model.errors import FallbackError
from ._model.report import Record, Report

__version__ = "0.2.0"
__all__ = [
    "FallbackError",
    "Record",
    "Report",
    "disable",
    "enable",
    "enabled",
    "guard",
    "report",
    "reset",
    "testing",
]
