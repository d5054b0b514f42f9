"""The file of `--report`, which a service's monitor may read at any moment."""

import contextlib
import json
import os
import re
from typing import Optional

from .._model.report import Report
from .._state import decision_file


def is_same_file(one: str, other: Optional[str]) -> bool:
    with contextlib.suppress(OSError):
        if other and os.path.samefile(one, other):
            return True
    return bool(other) and os.path.realpath(one) == os.path.realpath(other or "")


def holds_decisions(path: str) -> bool:
    """The script itself may name a decisions file, where the command line cannot see it."""
    try:
        return bool(
            re.search(f'(?<!\\\\)"{decision_file.FORMAT}"', decision_file.read_text(path)[0])
        )
    except (OSError, ValueError):
        return False


def can_be_rewritten(path: str) -> bool:
    """A pipe or a terminal gets one report, at the end."""
    is_stream = path.startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return not is_stream and (os.path.isfile(path) or not os.path.exists(path))


def write(path: str, report: Report) -> None:
    data = json.dumps(report.to_dict(), indent=1).encode()
    if not can_be_rewritten(path):
        with open(path, "ab") as file:
            file.write(data)
    elif holds_decisions(path):
        raise OSError(f"{path} is a decisions file")
    else:
        decision_file.replace(os.path.realpath(path), data, syncs=False)
