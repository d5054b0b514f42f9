"""Importing pyelftools with no harm to the program.

It imports `pdb`, for a debugging aid that we never use, and that imports `cmd` and `code`. A
program's own `code.py` would be run in that module's place, perhaps for a second time.
"""

import functools
import os
import sys
import types
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Type

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile

_COME_WITH_PDB = ("pdb", "bdb", "cmd", "code", "codeop")


def _is_hidden(name: str) -> bool:
    """Whether another file of this name comes before the standard module on the path."""
    found = PathFinder.find_spec(name)
    if found is None or found.origin is None:
        return False
    standard = os.path.dirname(os.path.realpath(types.__file__))  # Old virtualenvs link this file.
    return os.path.dirname(os.path.realpath(found.origin)) != standard


@functools.lru_cache(maxsize=None)
def file_class() -> Type["ELFFile"]:
    """pyelftools' class for a file. It gets an empty `pdb` if the real one would do that harm."""
    empty = types.ModuleType("pdb")
    try:
        if any(map(_is_hidden, _COME_WITH_PDB)):
            sys.modules.setdefault("pdb", empty)
        from elftools.elf.elffile import ELFFile
    finally:
        if sys.modules.get("pdb") is empty:
            del sys.modules["pdb"]
    return ELFFile
