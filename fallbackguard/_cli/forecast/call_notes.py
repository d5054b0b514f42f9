"""What the program's processes have seen, in a folder that they share."""

import contextlib
import json
import os
from typing import List, NamedTuple, Set

# What a note can say.
BEGAN = "a process has imported torch"
USED_GPU = "a process has started CUDA"
UNKNOWN = "the program uses this extension"
UNSEEN = "the ops of this script cannot be seen"
REFUSED = "a Nano would refuse this call"


class RefusedCall(NamedTuple):
    """One line of the program, whose call a Nano would probably refuse."""

    op: str  # As the report would name it.
    dtype: str
    route: str
    cause: str
    where: str
    is_allowed: bool  # By `force` or the decisions file, as `strict` asks.
    is_on_host: bool


class Seen(NamedTuple):
    """All of a run's notes."""

    has_begun: bool
    calls: List[RefusedCall]
    unknown: List[str]
    unseen: List[str]


class Notes:
    """Writes each note once, and at once, so that a process that is killed loses none."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._written: Set[object] = set()

    def add(self, *note: object) -> None:
        if note not in self._written:
            self._written.add(note)
            path = os.path.join(self._folder, os.urandom(8).hex())
            with contextlib.suppress(FileNotFoundError), open(path, "w") as file:
                json.dump(note, file)  # With no folder, the program has outlived its forecast.


def collect(folder: str) -> Seen:
    notes = set()
    for name in os.listdir(folder):
        with contextlib.suppress(ValueError), open(os.path.join(folder, name)) as file:
            notes.add(tuple(json.load(file)))
    calls = [RefusedCall(*note[1:]) for note in notes if note[0] == REFUSED]
    if (USED_GPU,) in notes:  # Then what the program left on the CPU stays there on the board.
        calls = [each for each in calls if not each.is_on_host]
    unknown = [note[1] for note in notes if note[0] == UNKNOWN]
    unseen = [note[1] for note in notes if note[0] == UNSEEN]
    return Seen((BEGAN,) in notes, sorted(calls), sorted(unknown), sorted(unseen))
