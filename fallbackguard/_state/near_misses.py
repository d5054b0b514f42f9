"""Why a decisions file did not cover a failure, where it nearly did."""

import difflib
import os
from typing import Any, Dict, List, Mapping, Optional

import torch

from .._model.calls import Key
from .._model.names import meanings


def of_path(path: str) -> Optional[str]:
    """For a file that does not exist."""
    folder, name = os.path.split(path)
    try:
        others = os.listdir(folder)
    except OSError:
        return None
    alike = [other for other in others if other.lower() == name.strip().lower()]
    alike = alike or difflib.get_close_matches(name, others, n=1, cutoff=0.92)
    return f"it does not exist, but {alike[0]!r} does" if alike else None


def of_entries(
    entries: List[Dict[str, Any]], key: Key, environment: Mapping[str, str], every_kind: bool
) -> Optional[str]:
    """Only `every_kind` tells of an entry that is sound, and is for another dtype or setting."""
    short = key.op.partition("::")[2].partition("@")[0]
    found = []
    for number, entry in enumerate(entries, 1):
        stored, differences = entry["environment"], []
        if entry["op"] != key.op:
            if short not in meanings(entry["op"].partition("@")[0].strip().lower()):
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
