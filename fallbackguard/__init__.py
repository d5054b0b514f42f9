"""Rerun a PyTorch op on the CPU when its CUDA kernel cannot launch."""

import sys
from typing import TYPE_CHECKING, Any

from . import testing
from ._api import disable, enable, enabled, guard, report, reset
from ._errors import FallbackError

if TYPE_CHECKING or sys.version_info < (3, 7):
    from ._report.record import Record, Site, Unrescued
    from ._report.report import Report
else:

    def __getattr__(name: str) -> Any:
        """Making these classes would take longer than all the rest of the import."""
        if name not in ("Record", "Report", "Site", "Unrescued"):
            raise AttributeError(f"module 'fallbackguard' has no attribute {name!r}")
        from ._report import record, report

        return getattr(report if name == "Report" else record, name)


del TYPE_CHECKING, Any, sys
__version__ = "0.3.0"
__all__ = [
    "FallbackError",
    "Record",
    "Report",
    "Site",
    "Unrescued",
    "disable",
    "enable",
    "enabled",
    "guard",
    "report",
    "reset",
    "testing",
]
