"""The log."""

import functools
import sys
from typing import Any

from loguru import logger

from .._model.report import printable

_NOT_THE_USER = frozenset(
    "fallbackguard wrapt torch torchvision torch_cluster torch_scatter torch_sparse "
    "torch_geometric pyg_lib contextlib threading concurrent asyncio runpy".split()
)


@functools.lru_cache(maxsize=None)
def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def users_line(otherwise: str = "") -> str:
    """The nearest frame outside the libraries. Failing that, `otherwise` or one in them."""
    frame: Any = sys._getframe()
    nearest = None
    while frame is not None:
        package = _package(frame.f_globals.get("__name__"))
        if package not in _NOT_THE_USER:
            break
        if nearest is None and package != "fallbackguard":
            nearest = frame
        frame = frame.f_back
    if frame is None and otherwise:
        return otherwise
    frame = frame or nearest
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the backward pass"


def warn(event: str, message: str, **data: Any) -> None:
    logger.bind(fallbackguard=dict(data, event=event)).warning("{}", printable(message))
