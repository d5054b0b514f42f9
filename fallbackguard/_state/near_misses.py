"""Why a decisions file did not cover a failure, where it nearly did."""

import contextlib
import difflib
import os
import re
from typing import Any, Dict, List, Mapping, Optional

import torch

from .._compat.dispatch import schemas
from .._model.calls import Key
from .._model.names import meanings


def _is_alike(one: str, other: str) -> bool:
    """Names that differ only in their numbers are meant to differ."""
    one, other = one.strip().lower(), other.strip().lower()
    if one == other or os.path.splitext(other)[0] == one:
        return True
    is_close = difflib.SequenceMatcher(None, one, other).ratio() >= 0.9
    return is_close and re.sub(r"\d", "", one) != re.sub(r"\d", "", other)


def _existing_like(path: str) -> Optional[str]:
    if os.path.exists(path):
        return path
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError, StopIteration):
        folder = _existing_like(folder) or folder
        return next(
            os.path.join(folder, other)
            for other in sorted(os.listdir(folder))
            if _is_alike(name, other)
        )
    return None


def of_path(path: str) -> Optional[str]:
    """For a file that did not exist when it was read."""
    found = _existing_like(path)
    if found is None or found == path or not os.path.isfile(found):
        return None
    return f"it does not exist, but {os.path.relpath(found, os.path.dirname(path))!r} does"


def _is_misspelt(stored: str, op: str) -> bool:
    """A name that torch knows is another op's, however alike it is."""
    is_close = difflib.SequenceMatcher(None, stored, op).ratio() >= 0.9
    return is_close and bool(schemas(op)) and not schemas(stored) and "_backward" not in stored


def of_entries(
    entries: List[Dict[str, Any]], key: Key, environment: Mapping[str, str], every_kind: bool
) -> Optional[str]:
    """Only `every_kind` tells of an entry that is sound, and is for another dtype or setting."""
    short = key.op.partition("::")[2].partition("@")[0]
    found = []
    for number, entry in enumerate(entries, 1):
        stored, differences = entry["environment"], []
        if entry["op"] != key.op:
            is_respelt = short in meanings(entry["op"].partition("@")[0].strip().lower())
            if not is_respelt and not _is_misspelt(entry["op"], key.op):
                continue
            differences.append(f'its "op" is {entry["op"]!r}, not {key.op!r}')
        is_other_call = False
        if entry["dtype"] != key.dtype:
            is_other_call = str(getattr(torch, entry["dtype"], "")) == f"torch.{entry['dtype']}"
            differences.append(f'its "dtype" is {entry["dtype"]!r}, not {key.dtype!r}')
        if not key.options.issuperset(entry["options"]):
            is_other_call = True
            lacking = sorted(set(entry["options"]) - key.options)
            differences.append(f'the call lacks its "options" {lacking}')
        for name in sorted({*stored, *environment}):
            if stored.get(name) != environment.get(name):
                differences.append(
                    f'its "{name}" is {stored.get(name)!r}, not {environment.get(name)!r}'
                )
        if differences and (every_kind or not is_other_call):
            found.append(
                (len(differences), f"decision {number} does not apply: " + "; ".join(differences))
            )
    return min(found)[1] if found else None
