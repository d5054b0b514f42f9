"""Rescues noted on disk as they happen, so that a process that is killed loses none."""

import contextlib
import json
import os
import shutil
from typing import Any, Dict, Hashable, Tuple

from .._model.report import Record, Report


class _Writer:
    def __init__(self, folder: str) -> None:
        self._folder, self._pid = folder, 0
        self._files: Dict[Hashable, Tuple[str, Any]] = {}

    def _own(self) -> Dict[Hashable, Tuple[str, Any]]:
        if self._pid != os.getpid():  # A forked worker counts only its own calls.
            self._pid, self._files = os.getpid(), {}
        return self._files

    def _write(self, key: Hashable, value: Any, data: Any) -> None:
        files = self._own()
        path = files[key][0] if key in files else os.path.join(self._folder, os.urandom(8).hex())
        files[key] = (path, value)
        with contextlib.suppress(OSError):  # The disk is full, or the report is already out.
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:  # One write and no truncation: a reader takes the first line.
                os.write(descriptor, json.dumps(data).encode() + b"\n")
            finally:
                os.close(descriptor)

    def call(self, key: Hashable, record: Record) -> None:
        files = self._own()
        total = files[key][1].plus(record) if key in files else record
        self._write(key, total, {"record": total})

    def names(self, matched: Dict[str, bool]) -> None:
        self._write("names", None, {"names": matched})


def follow(folder: str) -> None:
    from .._state.process import state

    writer = _Writer(folder)
    state.ledger.on_call.append(writer.call)
    state.ledger.on_names.append(writer.names)


def collect(folder: str, seconds: float) -> Report:
    """One report for all processes. The folder is removed."""
    records: Dict[Hashable, Record] = {}
    matched: Dict[str, bool] = {}
    for name in os.listdir(folder):
        with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, name)) as file:
            data = json.loads(file.readline())
            for spelling, seen in data.get("names", {}).items():
                matched[spelling] = seen or matched.get(spelling, False)
            if "record" in data:
                new = Record(*data["record"])
                new = new._replace(options=tuple(new.options), shapes=tuple(map(tuple, new.shapes)))
                key = (
                    new.op,
                    new.route,
                    new.reason,
                    new.device,
                    new.dtype,
                    new.options,
                    new.kernel,
                )
                records[key] = records[key].plus(new) if key in records else new
    shutil.rmtree(folder, ignore_errors=True)
    return Report(records.values(), [name for name in matched if not matched[name]], seconds)
