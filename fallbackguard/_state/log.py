"""Logging a warning, and finding the line of the user's program that a message should name."""

import functools
import sys
from types import FrameType
from typing import Optional

from loguru import logger

from .._model.text import printable

_NOT_THE_USER = frozenset(
    "fallbackguard wrapt torch torchvision torch_cluster torch_scatter torch_sparse "
    "torch_geometric pyg_lib contextlib threading concurrent asyncio runpy".split()
)


@functools.lru_cache(maxsize=None)
def _package(module: object) -> str:
    """The top-level package, from a module's `__name__`."""
    return str(module).partition(".")[0]


def users_line(otherwise: str = "") -> str:
    """The "file:line" of the nearest frame outside the libraries.

    Failing that, the result is `otherwise`, or else the nearest frame outside fallbackguard.
    """
    frame: Optional[FrameType] = sys._getframe()
    in_a_library = None
    while frame is not None:
        package = _package(frame.f_globals.get("__name__"))
        if package not in _NOT_THE_USER:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if in_a_library is None and package != "fallbackguard":
            in_a_library = frame
        frame = frame.f_back
    if otherwise:
        return otherwise
    if in_a_library is not None:
        return f"{in_a_library.f_code.co_filename}:{in_a_library.f_lineno}"
    return "the backward pass"  # Autograd's own threads have no Python caller.


def warn(event: str, message: str, **data: object) -> None:
    """Log a warning. A sink finds `event` and `data` in `record["extra"]["fallbackguard"]`."""
    logger.bind(fallbackguard=dict(data, event=event)).warning("{}", printable(message))
