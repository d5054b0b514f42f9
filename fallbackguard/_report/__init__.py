"""The report, the log and the decisions file. Nothing here imports torch."""

# A report that 0.1.0 pickled looks for these two classes here.
from .record import Record
from .report import Report

__all__ = ["Record", "Report"]
