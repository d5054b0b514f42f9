"""What the processes under one `fallbackguard run` share."""

import json
import os
import sys
import time
from typing import List, NamedTuple, Optional

from .._report.report import Report
from . import spool

VARIABLE = "_FALLBACKGUARD_RUN"


class Run(NamedTuple):
    """What every process under one `fallbackguard run` is told, as JSON in VARIABLE."""

    pid: int  # The process that prints the report.
    folder: str  # Every process notes its rescues here.
    began: float  # By `time.monotonic`, since a board's clock jumps when it finds a network.
    report: Optional[str]
    preload: Optional[str]
    # Each Python hands these two on, since a spawned worker starts with no script.
    folders: List[str]  # The folders of its script, and of the scripts above it.
    argv: List[str]  # The preloaded file sees this as `sys.argv` on Python 3.6.
    python: str  # Only this Python runs the preloaded file.
    forecast: Optional[List[str]]  # The folder for a forecast's notes, and the board's torch.

    def export(self) -> None:
        os.environ[VARIABLE] = json.dumps(self._asdict())

    def collect(self) -> Report:
        """Return the report so far."""
        return spool.collect(self.folder, time.monotonic() - self.began)


def this_python() -> str:
    """Return a text that identifies this Python. `python` and `python3` are often the same one."""
    return f"{sys.prefix} {sys.version}"
