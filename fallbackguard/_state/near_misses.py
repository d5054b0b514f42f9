"""Why a decisions file did not cover a failure, where it nearly did."""

import difflib
import os
import re
from typing import List, Mapping, Optional

import torch

from .._compat.dispatch import schemas
from .._compat.interrupts import ignoring
from .._model.names import meanings
from .._model.wording import Wording
from .decision_file import Entry

_CLOSE = 0.9  # Two names with this difflib ratio or more may be one name, mistyped.


def _is_close(one: str, other: str) -> bool:
    return difflib.SequenceMatcher(None, one, other).ratio() >= _CLOSE


def _is_alike(wanted: str, existing: str) -> bool:
    """Whether the name of a file or folder may be a slip for one that exists.

    Names that differ only in their numbers are meant to differ.
    """
    wanted = wanted.strip().lower()
    existing = existing.strip().lower()
    if wanted == existing or os.path.splitext(existing)[0] == wanted:
        return True
    return _is_close(wanted, existing) and re.sub(r"\d", "", wanted) != re.sub(r"\d", "", existing)


def _existing_like(path: str) -> Optional[str]:
    """The path if it exists, or else an existing path whose parts are alike."""
    if os.path.exists(path):
        return path
    folder, name = os.path.split(path)
    with ignoring(OSError):
        folder = _existing_like(folder) or folder
        for existing in sorted(os.listdir(folder)):
            if _is_alike(name, existing):
                return os.path.join(folder, existing)
    return None


def of_path(path: str) -> Optional[str]:
    """Name the file that was probably meant, for a decisions file that did not exist."""
    found = _existing_like(path)
    if found is None or found == path or not os.path.isfile(found):
        return None
    return f"it does not exist, but {os.path.relpath(found, os.path.dirname(path))!r} does"


def _is_misspelt(stored: str, op: str) -> bool:
    """Whether an entry's name is a slip for one of torch's ops.

    A name that torch knows is another op's, however alike the two are.
    """
    if not _is_close(stored, op):
        return False
    return bool(schemas(op)) and not schemas(stored) and "_backward" not in stored


def of_entries(
    entries: List[Entry], call: Wording, environment: Mapping[str, str], every_kind: bool
) -> Optional[str]:
    """Say how the entry that comes nearest to a call differs from the call.

    A sound entry that is for another dtype or setting counts only with `every_kind`.
    """
    short = call.op.partition("::")[2].partition("@")[0]
    misses = []  # Each is a count of differences, and their description.
    for number, entry in enumerate(entries, 1):
        differences = []
        if entry["op"] != call.op:
            is_respelt = short in meanings(entry["op"].partition("@")[0].strip().lower())
            if not is_respelt and not _is_misspelt(entry["op"], call.op):
                continue
            differences.append(f'its "op" is {entry["op"]!r}, not {call.op!r}')
        is_other_call = False
        if entry["dtype"] != call.dtype:
            # A dtype that torch spells in just this way is no mistake. An alias such as "float" is.
            is_other_call = str(getattr(torch, entry["dtype"], "")) == f"torch.{entry['dtype']}"
            differences.append(f'its "dtype" is {entry["dtype"]!r}, not {call.dtype!r}')
        if not call.answers_to.issuperset(entry["options"]):
            is_other_call = True
            lacking = sorted(set(entry["options"]) - call.answers_to)
            has = sorted(filter(None, [*call.options, call.layout]))
            differences.append(f'the call lacks its "options" {lacking}, and has {has}')
        stored = entry["environment"]
        for name in sorted({*stored, *environment}):
            if stored.get(name) != environment.get(name):
                differences.append(
                    f'its "{name}" is {stored.get(name)!r}, not {environment.get(name)!r}'
                )
        if differences and (every_kind or not is_other_call):
            description = f"decision {number} does not apply: " + "; ".join(differences)
            misses.append((len(differences), description))
    return min(misses)[1] if misses else None
