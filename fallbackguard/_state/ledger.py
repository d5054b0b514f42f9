"""Counting rescues and failures, and logging the first of each."""

import time
from typing import Callable, Dict, Hashable, List, NamedTuple, Optional

from .._compat.interrupts import ProcessLock
from .._model.calls import Key
from .._model.record import Record, Site, Tally, Unrescued, shapes_text
from .._model.report import Report
from .log import warn

_ROUTES = {"cpu": "the CPU", "gpu": "the GPU by another route", "relaunch": "the GPU, relaunched"}


class Row(NamedTuple):
    """What tells one record of the report from another."""

    key: Key
    name: str
    route: str
    detail: Hashable  # The kind of failure or, for a relaunch, the library and the cap.


class Ledger:
    """The counts that the report is made from."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._tallies: Dict[Row, Tally] = {}
        self._failures: Dict[Hashable, Unrescued] = {}
        self._matched: Dict[str, bool] = {}  # By a `force` or `exclude` name, whether an op had it.
        self._began: Optional[float] = None
        # Each hears of every rescued call: its row, its first record, and that one call's cost.
        self.on_call: List[Callable[[Row, Record, Site], None]] = []
        self.on_failure: List[Callable[[Unrescued], None]] = []
        # Each hears when a `force` or `exclude` name is given or first matches.
        self.on_names: List[Callable[[Dict[str, bool]], None]] = []

    def begin(self, spellings: List[str]) -> None:
        """Note that guarding is on, with these `force` and `exclude` names."""
        if spellings or not self._began:
            with self._lock():
                self._began = self._began or time.perf_counter()
                self._note({name: False for name in spellings if name not in self._matched})

    def match(self, spelling: str) -> None:
        """Note that an op has had this `force` or `exclude` name."""
        if not self._matched.get(spelling):
            with self._lock():
                self._note({spelling: True})

    def _note(self, names: Dict[str, bool]) -> None:
        if names:
            self._matched.update(names)
            for listener in self.on_names:
                listener(names)

    def count(self, row: Row, describe: Callable[[], Record], site: Site) -> None:
        """Count a rescued call. The first of its row is logged, with what `describe` gives."""
        with self._lock():
            tally = self._tallies.get(row)
            is_new = tally is None
            if tally is None:
                first = describe()._replace(where=site.where, shapes=site.shapes)
                tally = self._tallies[row] = Tally(first)
            tally.add(site)
            for listener in self.on_call:
                listener(row, tally.first, site)
            record = tally.record() if is_new else None
        if record is not None:
            inputs = ", ".join(filter(None, [record.inputs(), shapes_text(record.shapes)]))
            warn(
                "fallback",
                f"{record.op} runs on {_ROUTES[record.route]}: {inputs}, at {record.where} "
                f"({record.error or record.reason})",
                **record.to_dict(),
            )

    def fail(self, failure: Unrescued) -> None:
        """Count an error that has reached the program, and log the first of its kind."""
        with self._lock():
            known = self._failures.get(failure.key())
            calls = 1 if known is None else known.calls + 1
            self._failures[failure.key()] = (known or failure)._replace(calls=calls)
            for listener in self.on_failure:
                listener(failure)
        if known is None:
            error = " ".join(failure.error.split())
            message = f"{failure.op} was not rescued, at {failure.where}: {error}"
            warn("not_rescued", message, **failure._asdict())

    def report(self) -> Report:
        with self._lock():
            seconds = time.perf_counter() - self._began if self._began else 0.0
            unmatched = [name for name, matched in self._matched.items() if not matched]
            records = [tally.record() for tally in self._tallies.values()]
            return Report(records, unmatched, seconds, self._failures.values())

    def clear(self, keeps_names: bool = False) -> None:
        with self._lock():
            self._tallies.clear()
            self._failures.clear()
            if not keeps_names:
                self._matched.clear()
            if self._began is not None:
                self._began = time.perf_counter()
