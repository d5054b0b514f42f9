"""Keeping the modules that we import at start-up from hiding a script's own.

Python puts the script's folder on the path only after `sitecustomize` has run. By then we have the
standard `random`, and a `random.py` beside the script would never be imported.
"""

import os
import re
import sys
from importlib.machinery import PathFinder
from typing import List, Optional, Set

_OURS = {"fallbackguard", "wrapt"}


def first_on_path(arguments: List[str]) -> str:
    """The folder that a Python with these arguments will put first on its path."""
    words = iter(arguments)
    for word in words:
        if word == "-" or re.match(r"-[^-WX]*[cm]", word):
            break
        if re.fullmatch(r"-[^-WX]*[WX]", word):
            next(words, None)  # That is the option's value.
        elif not word.startswith("-"):
            path = os.path.realpath(word)
            return path if os.path.isdir(path) else os.path.dirname(path)
    return os.path.realpath(os.curdir)


def _has_another(folder: str, name: str) -> bool:
    """Whether the folder has a module of this name, other than the one that is loaded."""
    found = PathFinder.find_spec(name, [folder])
    loaded: Optional[str] = getattr(sys.modules[name], "__file__", None)
    if found is None or found.origin is None or not found.has_location or loaded is None:
        return False
    return os.path.realpath(found.origin) != os.path.realpath(loaded)


def forget(imported: Set[str], folder: str) -> None:
    """Forget each of these modules that the folder has another of. What imported it keeps it."""
    hidden = {name for name in imported - _OURS if "." not in name and _has_another(folder, name)}
    for name in imported:
        if name.partition(".")[0] in hidden:
            del sys.modules[name]
