"""Rescues noted on disk as they happen, so that a process that is killed loses none."""

import contextlib
import itertools
import json
import os
from typing import Any, Dict, Hashable, Tuple

from .._model.report import Record, Report, Site, Tally, Unrescued


class _Writer:
    def __init__(self, folder: str) -> None:
        self._folder, self._pid = folder, 0
        self._files: Dict[Hashable, Tuple[str, Any]] = {}

    def _own(self, key: Hashable, empty: Any) -> Tuple[str, Any]:
        """The key's file, and what has been counted for it."""
        if self._pid != os.getpid():  # A forked worker counts only its own calls.
            self._pid, self._files = os.getpid(), {}
        if key not in self._files:
            self._files[key] = (os.path.join(self._folder, os.urandom(8).hex()), empty)
        return self._files[key]

    @staticmethod
    def _write(path: str, data: Any, flags: int = 0) -> None:
        with contextlib.suppress(OSError):  # The disk is full, or the report is already out.
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o600)
            try:  # One write and no truncation: a reader takes the first line.
                os.write(descriptor, json.dumps(data).encode() + b"\n")
            finally:
                os.close(descriptor)

    def call(self, key: Hashable, first: Record, site: Site) -> None:
        path, tally = self._own(key, Tally(first))
        tally.add(site)
        self._write(path, {"record": tally.record()})

    def failure(self, failure: Unrescued) -> None:
        path, calls = self._own(("failure", *failure.key()), [0])
        calls[0] += 1
        self._write(path, {"failure": failure._replace(calls=calls[0])})

    def names(self, matched: Dict[str, bool]) -> None:
        self._write(self._own("names", None)[0], {"names": matched}, os.O_APPEND)


def follow(folder: str) -> None:
    from .._state.process import state

    writer = _Writer(folder)
    state.ledger.on_call.append(writer.call)
    state.ledger.on_failure.append(writer.failure)
    state.ledger.on_names.append(writer.names)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def collect(folder: str, seconds: float) -> Report:
    """One report for all processes."""
    records: Dict[Hashable, Record] = {}
    failures: Dict[Hashable, Unrescued] = {}
    matched: Dict[str, bool] = {}
    for name in sorted(os.listdir(folder)):
        with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, name)) as file:
            data = json.loads(file.readline())
            for part in itertools.chain([data], map(json.loads, file)) if "names" in data else ():
                for spelling, seen in part["names"].items():
                    matched[spelling] = seen or matched.get(spelling, False)
            if "record" in data:
                new = Record(*_as_tuples(data["record"]))
                new = new._replace(sites=tuple(Site(*site) for site in new.sites))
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
            if "failure" in data:
                failure = Unrescued(*data["failure"])
                before = failures[failure.key()].calls if failure.key() in failures else 0
                failures[failure.key()] = failure._replace(calls=before + failure.calls)
    unmatched = [name for name in matched if not matched[name]]
    return Report(records.values(), unmatched, seconds, failures.values())
