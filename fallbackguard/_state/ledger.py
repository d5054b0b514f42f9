"""Counting rescues and failures, and logging the first of each."""

import time
from typing import Callable, Dict, Hashable, List, Optional

from .._compat.interrupts import ProcessLock
from .._model.report import Record, Report, Site, Tally, Unrescued, shapes_text
from .log import warn

_ROUTES = {"cpu": "the CPU", "gpu": "the GPU by another route", "relaunch": "the GPU, relaunched"}


class Ledger:
    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._tallies: Dict[Hashable, Tally] = {}
        self._failures: Dict[Hashable, Unrescued] = {}
        self.calls = 0  # Rescued ones, of any op. It never goes back.
        self._matched: Dict[str, bool] = {}
        self._began: Optional[float] = None
        # Each hears of every rescued call: its key, its first record, and that one call's cost.
        self.on_call: List[Callable[[Hashable, Record, Site], None]] = []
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
        if not self._matched.get(spelling):
            with self._lock():
                self._note({spelling: True})

    def _note(self, names: Dict[str, bool]) -> None:
        if names:
            self._matched.update(names)
            for listener in self.on_names:
                listener(names)

    def count(self, key: Hashable, describe: Callable[[], Record], site: Site) -> None:
        with self._lock():
            tally = self._tallies.get(key)
            is_new = tally is None
            if tally is None:
                first = describe()._replace(where=site.where, shapes=site.shapes)
                tally = self._tallies[key] = Tally(first)
            tally.add(site)
            self.calls += 1
            for listener in self.on_call:
                listener(key, tally.first, site)
            record = tally.record() if is_new else None
        if record is not None:
            inputs = ", ".join(filter(None, [record.inputs(), shapes_text(record.shapes)]))
            warn(
                "fallback",
                f"{record.op} runs on {_ROUTES[record.route]}: {inputs}, at {record.where} "
                f"({record.error or record.reason})",
                **record.to_dict(),
            )

    def fail(self, op: str, where: str, error: BaseException) -> None:
        """Count an error that is on its way to the program. It may pass here several times."""
        if vars(error).get("_fallbackguard_counted"):
            return
        vars(error)["_fallbackguard_counted"] = True
        failure = Unrescued(op, where, str(error).strip()[:2000])
        with self._lock():
            known = self._failures.get(failure.key())
            self._failures[failure.key()] = (
                known._replace(calls=known.calls + 1) if known else failure
            )
            for listener in self.on_failure:
                listener(failure)
        if known is None:
            message = f"{op} was not rescued, at {failure.where}: {' '.join(failure.error.split())}"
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
            self._began = self._began and time.perf_counter()
