"""Rescues noted on disk as they happen, so that a process that is killed loses none."""

import contextlib
import json
import os
import time
from typing import Any, Dict, Hashable, Iterator, Mapping, Set, Tuple

from .._compat.optional_torch import has_torch
from .._report.record import Record, Site, Tally, Unrescued
from .._report.report import Origin, Report, origin_here


class _Writer:
    """Keeps a file for each kind of rescue or failure in this process, with its total so far."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._paths: Dict[Hashable, str] = {}
        self._tallies: Dict[Hashable, Tally] = {}
        self._failures: Dict[Tuple[str, ...], Unrescued] = {}
        self._has_complained = False

    def _start_afresh_if_forked(self) -> None:
        """Forget the parent's files and counts, so that a worker notes only its own calls."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._paths = {}
            self._tallies = {}
            self._failures = {}

    def _write(self, key: Hashable, data: Mapping[str, object], flags: int = 0) -> None:
        """Write one line of JSON to the key's file, over its start unless `flags` say to append."""
        if key not in self._paths:
            name = f"{time.monotonic():020.6f}-{os.urandom(8).hex()}"  # Names sort by age.
            self._paths[key] = os.path.join(self._folder, name)
        try:
            descriptor = os.open(self._paths[key], os.O_WRONLY | os.O_CREAT | flags, 0o600)
            try:  # The file is never truncated, since a reader takes only the first line.
                os.write(descriptor, json.dumps(data).encode() + b"\n")
            finally:
                os.close(descriptor)
        except FileNotFoundError:  # The report is already out.
            pass
        except OSError as error:  # The disk is full, or this process has become another user.
            self._complain(error)

    def _complain(self, error: OSError) -> None:
        if not self._has_complained:
            self._has_complained = True
            text = f"fallbackguard: the report will lack rescues of process {self._pid}: {error}\n"
            with contextlib.suppress(OSError):
                os.write(2, os.fsencode(text))

    def call(self, key: Hashable, first: Record, site: Site) -> None:
        """Note one rescued call."""
        self._start_afresh_if_forked()
        key = (key, site.where, site.layer)  # A model has many layers, and a write must be small.
        tally = self._tallies.setdefault(key, Tally(first))
        tally.add(site)
        self._write(key, {"record": tally.record()})

    def failure(self, failure: Unrescued) -> None:
        """Note one failure that reached the program."""
        self._start_afresh_if_forked()
        failure.count_in(self._failures)
        self._write(("failure", failure.key()), {"failure": self._failures[failure.key()]})

    def origin(self, known: Origin) -> None:
        """Note that this process is guarded, with what it knows of its GPU and versions."""
        self._start_afresh_if_forked()
        self._write("origin", {"origin": known}, os.O_APPEND)

    def names(self, matched: Dict[str, bool]) -> None:
        """Note, for op names that the user gave, whether each has matched an op."""
        self._start_afresh_if_forked()
        self._write("names", {"names": matched}, os.O_APPEND)


def follow(folder: str) -> None:
    """Note this process's rescues and failures in the folder from now on."""
    import wrapt

    from .._core.environment import origin_of, running_gpu
    from .._core.state import state
    from .._report.ledger import Row

    writer = _Writer(folder)
    ops: Set[str] = set()

    def note_new_package(row: Row, first: Record, site: Site) -> None:
        if row.op not in ops:
            ops.add(row.op)
            writer.origin(origin_of([row.op], is_guarded=True))

    def note_torch(torch: object) -> None:
        from .._compat.devices import when_cuda_starts

        writer.origin(origin_of([], is_guarded=True))
        when_cuda_starts(lambda: writer.origin({"gpu": running_gpu(), "versions": {}}))

    if not has_torch():
        writer.origin(origin_of([], is_guarded=True))
    wrapt.register_post_import_hook(note_torch, "torch")
    state.ledger.on_call += [writer.call, note_new_package]
    state.ledger.on_failure.append(writer.failure)
    state.ledger.on_names.append(writer.names)


def _as_tuples(value: Any) -> Any:
    """Turn JSON's lists back into tuples, at every depth."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _notes(folder: str) -> Iterator[Dict[str, Any]]:
    """Yield every process's notes, from the oldest file."""
    for name in sorted(os.listdir(folder)):
        with contextlib.suppress(OSError, ValueError), open(os.path.join(folder, name)) as file:
            first = json.loads(file.readline())
            yield first
            if "names" in first or "origin" in first:  # Only these files are appended to.
                yield from map(json.loads, file)


def _kind_of(record: Record) -> Hashable:
    """Return what two processes' records have in common, if they are to be counted as one."""
    call = (record.op, record.route, record.reason, record.device, record.dtype, record.options)
    return (*call, record.kernel, record.block, record.narrowed_block)


def collect(folder: str, seconds: float) -> Report:
    """Merge the notes of all processes into one report."""
    tallies: Dict[Hashable, Tally] = {}
    failures: Dict[Tuple[str, ...], Unrescued] = {}
    matched: Dict[str, bool] = {}
    versions: Dict[str, str] = {}
    gpu = ""
    for note in _notes(folder):
        if "record" in note:
            record = Record(*_as_tuples(note["record"]))
            tally = tallies.setdefault(_kind_of(record), Tally(record))
            for site in record.sites:
                tally.add(Site(*site))
        elif "failure" in note:
            Unrescued(*note["failure"]).count_in(failures)
        elif "names" in note:
            for spelling, seen in note["names"].items():
                matched[spelling] = seen or matched.get(spelling, False)
        else:
            gpu = note["origin"]["gpu"] or gpu
            versions.update(note["origin"]["versions"])
    records = [tally.record() for tally in tallies.values()]
    unmatched = [name for name in matched if not matched[name]]
    here = origin_here(bool(versions or records or failures), gpu, versions)
    return Report(records, unmatched, seconds, failures.values(), here)
