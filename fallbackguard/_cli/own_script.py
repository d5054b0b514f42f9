"""Which script a Python is about to run. At start-up its folder is not yet on the path."""

import os
import re
import sys
from typing import List

from . import processes


def argv_for(arguments: List[str]) -> List[str]:
    """List the `sys.argv` that a Python with these arguments begins with."""
    words = iter(arguments)
    for word in words:
        if word == "-" or not word.startswith("-"):
            return [word, *words]
        option = re.fullmatch(
            r"-[^-]*?([cmWX])(.*)", word, re.DOTALL
        )  # The four that take a value.
        if option is not None:
            letter, value = option.groups()
            if not value:
                next(words, None)
            if letter in "cm":
                return [f"-{letter}", *words]
    return [""]


def argv() -> List[str]:
    """Return this Python's `sys.argv`, which Python 3.6 sets only after start-up."""
    return getattr(sys, "argv", None) or argv_for(processes.own_arguments())


def folders() -> List[str]:
    """List the folder that this Python puts first on its path, and that of a script it is given.

    The second folder is for a launcher such as torchrun.
    """
    words = argv()
    first = os.curdir if words[0] in ("", "-", "-c", "-m") else words[0]
    scripts = [word for word in words if word.endswith(".py") and os.path.isfile(word)]
    try:
        paths = [os.path.realpath(each) for each in [first, *scripts[:1]]]
    except FileNotFoundError:  # The current folder has been deleted.
        return []
    return [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
