"""Keeping the modules that we import at start-up from hiding a script's own.

Python puts the script's folder on the path only after `sitecustomize` has run. By then we have the
standard `random`, and a `random.py` beside the script would never be imported.
"""

import os
import sys
from importlib.machinery import PathFinder
from typing import List, Optional, Set

_OURS = {"fallbackguard", "wrapt"}


def _has_another(folders: List[str], name: str) -> bool:
    """Whether a folder has a module of this name, other than the one that is loaded."""
    found = PathFinder.find_spec(name, folders)
    loaded: Optional[str] = getattr(sys.modules[name], "__file__", None)
    if found is None or found.origin is None or not found.has_location or loaded is None:
        return False
    return os.path.realpath(found.origin) != os.path.realpath(loaded)


def forget(imported: Set[str], folders: List[str]) -> None:
    """Forget each of these modules that a folder has another of. What imported it keeps it."""
    hidden = {name for name in imported - _OURS if "." not in name and _has_another(folders, name)}
    for name in imported:
        if name.partition(".")[0] in hidden:
            del sys.modules[name]
