"""Rescues noted on disk as they happen, so that a process that is killed loses none."""

import contextlib
import itertools
import json
import os
from typing import Any, Dict, Hashable, Mapping

from .._model.record import Record, Site, Tally, Unrescued
from .._model.report import Report


class _Writer:
    """Keeps a file for each kind of rescue or failure in this process, with its total so far."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._paths: Dict[Hashable, str] = {}
        self._tallies: Dict[Hashable, Tally] = {}
        self._failure_counts: Dict[Hashable, int] = {}

    def _start_afresh_if_forked(self) -> None:
        """Forget the parent's files and counts, so that a worker notes only its own calls."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._paths = {}
            self._tallies = {}
            self._failure_counts = {}

    def _write(self, key: Hashable, data: Mapping[str, object], flags: int = 0) -> None:
        """Write one line of JSON to the key's file, over its start unless `flags` say to append."""
        if key not in self._paths:
            self._paths[key] = os.path.join(self._folder, os.urandom(8).hex())
        with contextlib.suppress(OSError):  # The disk is full, or the report is already out.
            descriptor = os.open(self._paths[key], os.O_WRONLY | os.O_CREAT | flags, 0o600)
            try:  # The file is never truncated, since a reader takes only the first line.
                os.write(descriptor, json.dumps(data).encode() + b"\n")
            finally:
                os.close(descriptor)

    def call(self, key: Hashable, first: Record, site: Site) -> None:
        """Note one rescued call."""
        self._start_afresh_if_forked()
        tally = self._tallies.setdefault(key, Tally(first))
        tally.add(site)
        self._write(key, {"record": tally.record()})

    def failure(self, failure: Unrescued) -> None:
        """Note one failure that reached the program."""
        self._start_afresh_if_forked()
        key = ("failure", *failure.key())
        calls = self._failure_counts.get(key, 0) + 1
        self._failure_counts[key] = calls
        self._write(key, {"failure": failure._replace(calls=calls)})

    def names(self, matched: Dict[str, bool]) -> None:
        """Note, for op names that the user gave, whether each has matched an op."""
        self._start_afresh_if_forked()
        self._write("names", {"names": matched}, os.O_APPEND)


def follow(folder: str) -> None:
    """Note this process's rescues and failures in the folder from now on."""
    from .._state.process import state

    writer = _Writer(folder)
    state.ledger.on_call.append(writer.call)
    state.ledger.on_failure.append(writer.failure)
    state.ledger.on_names.append(writer.names)


def _as_tuples(value: Any) -> Any:
    """Turn JSON's lists back into tuples, at every depth."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def collect(folder: str, seconds: float) -> Report:
    """Merge the notes of all processes into one report."""
    records: Dict[Hashable, Record] = {}
    failures: Dict[Hashable, Unrescued] = {}
    matched: Dict[str, bool] = {}
    for name in sorted(os.listdir(folder)):
        with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, name)) as file:
            data = json.loads(file.readline())
            if "names" in data:  # Only this kind of file has more lines than one.
                for part in itertools.chain([data], map(json.loads, file)):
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
                    new.block,
                    new.narrowed_block,
                )
                if key in records:
                    new = records[key].plus(new)
                records[key] = new
            if "failure" in data:
                failure = Unrescued(*data["failure"])
                before = failures[failure.key()].calls if failure.key() in failures else 0
                failures[failure.key()] = failure._replace(calls=before + failure.calls)
    unmatched = [name for name in matched if not matched[name]]
    return Report(records.values(), unmatched, seconds, failures.values())
