"""Counting rescues, and logging the first of each."""

import os
import sys
import threading
import time
from typing import Any, Callable, Dict, Hashable, Iterable, List, Optional

from loguru import logger

from .._model.report import Record, Report, printable

_NOT_THE_USER = frozenset(
    "fallbackguard wrapt torch torchvision torch_cluster torch_scatter torch_sparse "
    "torch_geometric pyg_lib contextlib threading concurrent asyncio runpy".split()
)


def users_line() -> str:
    """The nearest frame outside the libraries; failing that, the nearest outside this one."""
    frame: Any = sys._getframe()
    nearest = None
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _NOT_THE_USER:
            break
        if nearest is None and package != "fallbackguard":
            nearest = frame
        frame = frame.f_back
    frame = frame or nearest
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the backward pass"


def warn(event: str, message: str, **data: Any) -> None:
    logger.bind(fallbackguard=dict(data, event=event)).warning("{}", printable(message))


class Ledger:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._records: Dict[Hashable, Record] = {}
        self._matched: Dict[str, bool] = {}
        self._began: Optional[float] = None
        # Each hears of every rescued call: (key, record of that one call).
        self.on_call: List[Callable[[Hashable, Record], None]] = []
        # Each hears when a `force` or `exclude` name is given or first matches.
        self.on_names: List[Callable[[Dict[str, bool]], None]] = []

    def begin(self, spellings: Iterable[str]) -> None:
        """Note that guarding is on, with these `force` and `exclude` names."""
        with self.lock:
            self._began = self._began or time.perf_counter()
            self._note({name: False for name in spellings if name not in self._matched})

    def match(self, spelling: str) -> None:
        if not self._matched.get(spelling):
            with self.lock:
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
        with self.lock:
            known = self._records.get(key)
            record = (known or describe())._replace(
                calls=1, transfer_seconds=transfer, compute_seconds=compute, bytes_moved=moved
            )
            self._records[key] = known.plus(record) if known else record
            for listener in self.on_call:
                listener(key, record)
        if known is None:
            route = "the CPU" if record.route == "cpu" else "the GPU by another route"
            warn(
                "fallback",
                f"{record.op} runs on {route}: {record.inputs()}, at {record.where} "
                f"({record.error or record.reason})",
                **record.to_dict(),
            )

    def report(self) -> Report:
        with self.lock:
            seconds = time.perf_counter() - self._began if self._began else 0.0
            unmatched = [name for name, matched in self._matched.items() if not matched]
            return Report(list(self._records.values()), unmatched, seconds)

    def clear(self) -> None:
        with self.lock:
            self._records.clear()
            self._matched.clear()
            self._began = self._began and time.perf_counter()


ledger = Ledger()

if hasattr(os, "register_at_fork"):  # Another thread may hold the lock as a worker is forked.
    os.register_at_fork(after_in_child=lambda: setattr(ledger, "lock", threading.RLock()))
