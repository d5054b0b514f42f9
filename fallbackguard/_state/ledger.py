"""Counting rescues, and logging the first of each."""

import time
from typing import Callable, Dict, Hashable, Iterable, List, Optional

from .._compat.interrupts import ProcessLock
from .._model.report import Record, Report
from .log import warn

_ROUTES = {"cpu": "the CPU", "gpu": "the GPU by another route", "relaunch": "the GPU, relaunched"}


class Ledger:
    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._records: Dict[Hashable, Record] = {}
        self._matched: Dict[str, bool] = {}
        self._began: Optional[float] = None
        # Each hears of every rescued call: (key, record of that one call).
        self.on_call: List[Callable[[Hashable, Record], None]] = []
        # Each hears when a `force` or `exclude` name is given or first matches.
        self.on_names: List[Callable[[Dict[str, bool]], None]] = []

    def begin(self, spellings: Iterable[str]) -> None:
        """Note that guarding is on, with these `force` and `exclude` names."""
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
                listener(self._matched)

    def count(
        self,
        key: Hashable,
        describe: Callable[[], Record],
        transfer: float,
        compute: float,
        moved: int,
    ) -> None:
        with self._lock():
            known = self._records.get(key)
            record = (known or describe())._replace(
                calls=1, transfer_seconds=transfer, compute_seconds=compute, bytes_moved=moved
            )
            self._records[key] = known.plus(record) if known else record
            for listener in self.on_call:
                listener(key, record)
        if known is None:
            warn(
                "fallback",
                f"{record.op} runs on {_ROUTES[record.route]}: {record.inputs()}, "
                f"at {record.where} ({record.error or record.reason})",
                **record.to_dict(),
            )

    def report(self) -> Report:
        with self._lock():
            seconds = time.perf_counter() - self._began if self._began else 0.0
            unmatched = [name for name, matched in self._matched.items() if not matched]
            return Report(list(self._records.values()), unmatched, seconds)

    def clear(self) -> None:
        with self._lock():
            self._records.clear()
            self._matched.clear()
            self._began = self._began and time.perf_counter()
