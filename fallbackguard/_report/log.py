"""Logging a warning, and finding the line of the user's program that a message should name."""

import functools
import os
import sys
from types import FrameType
from typing import Optional

import loguru

from .._compat.optional_torch import has_torch
from .report_table import printable

_NOT_THE_USER = frozenset(
    "fallbackguard wrapt torch torchvision torch_cluster torch_scatter torch_sparse "
    "torch_geometric pyg_lib cupy numba triton jax "
    "contextlib threading concurrent asyncio runpy loguru "
    "importlib _frozen_importlib _frozen_importlib_external".split()
)
_GENERATED = "<eval_with_key>"  # How the file names of torch.fx's code begin.


@functools.lru_cache(maxsize=None)
def _package(module: object) -> str:
    """Return the top-level package, from a module's `__name__`."""
    return str(module).partition(".")[0]


def users_line(otherwise: str = "") -> str:
    """Return the "file:line" of the nearest frame outside the libraries.

    Failing that, the result is `otherwise`, or else the nearest frame outside fallbackguard.
    """
    frame: Optional[FrameType] = sys._getframe()
    in_a_library = None
    while frame is not None:
        package = _package(frame.f_globals.get("__name__"))
        if package not in _NOT_THE_USER and not frame.f_code.co_filename.startswith(_GENERATED):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if in_a_library is None and package not in ("fallbackguard", "loguru"):
            in_a_library = frame
        frame = frame.f_back
    if otherwise:
        return otherwise
    if in_a_library is not None:
        return f"{in_a_library.f_code.co_filename}:{in_a_library.f_lineno}"
    # Autograd's own threads have no Python caller, and nor have MXNet's or an exit handler.
    return "the backward pass" if has_torch() else "an unknown line"


def _point_at_users_line(record: "loguru.Record") -> None:
    """Make loguru's prefix read "fallbackguard:model.py:5", where it would name this file."""
    file, _, line = users_line().rpartition(":")
    record["name"] = "fallbackguard"
    record["function"] = printable(os.path.basename(file)) or ("backward" if has_torch() else "")
    record["line"] = int(line) if line.isdigit() else 0


def warn(event: str, message: str, **data: object) -> None:
    """Log a warning. A sink finds `event` and `data` in `record["extra"]["fallbackguard"]`."""
    ours = loguru.logger.bind(fallbackguard=dict(data, event=event))
    ours.patch(_point_at_users_line).warning("{}", printable(message))
