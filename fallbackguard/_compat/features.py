"""Looking up the names that only some versions of torch have.

A missing name reads as "this torch lacks the feature", and so would one that torch had renamed.
Every probe is therefore listed, and a test checks that the newest torch has them all.
"""

from typing import Any, Dict

import torch

found: Dict[str, bool] = {}  # By path, whether each probe found its target.
_MISSING = object()


def _look_up(path: str) -> Any:
    value: Any = torch
    for name in path.split("."):
        value = getattr(value, name, _MISSING)
    found[path] = value is not _MISSING
    return value


def probe(path: str, otherwise: Any = None) -> Any:
    """Return `torch.<path>`, or `otherwise` if this torch has no such name."""
    value = _look_up(path)
    return otherwise if value is _MISSING else value


def has(path: str) -> bool:
    """Whether this torch has `torch.<path>`."""
    return _look_up(path) is not _MISSING
