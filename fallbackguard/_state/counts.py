"""What one stretch of time has seen: the whole process's, or one `with` block's."""

import time
from typing import Dict, FrozenSet, Hashable, Iterable, List, NamedTuple, Optional, Tuple

from .._model.origin import Origin
from .._model.record import Record, Site, Tally, Unrescued
from .._model.report import Report


class Row(NamedTuple):
    """What tells one record of the report from another."""

    op: str  # With its namespace: "torch_cluster::radius".
    device: str
    dtype: str
    options: FrozenSet[str]
    name: str  # What the report calls the op.
    route: str
    detail: Hashable  # The kind of failure or, for a relaunch, the library and the cap.


class Counts:
    """The makings of one report. The ledger's lock covers every change."""

    def __init__(self) -> None:
        self.tallies: Dict[Row, Tally] = {}
        self.failures: Dict[Tuple[str, ...], Unrescued] = {}
        self.matched: Dict[str, bool] = {}  # By a `force` or `exclude` name, whether an op had it.
        self.began: Optional[float] = None  # None while nothing has been guarded.
        self.ended: Optional[float] = None

    def begin(self, spellings: Iterable[str]) -> None:
        """Note that guarding is on, with these `force` and `exclude` names."""
        if self.began is None:
            self.began = time.perf_counter()
        for spelling in spellings:
            self.matched.setdefault(spelling, False)

    def count(self, row: Row, record: Record, site: Site) -> Tally:
        """Count a rescued call. `record` describes its row."""
        if row not in self.tallies:
            first = record._replace(where=site.where, shapes=site.shapes, layer=site.layer)
            self.tallies[row] = Tally(first)
        self.tallies[row].add(site)
        return self.tallies[row]

    def ops(self) -> List[str]:
        """Return the qualified names of the ops that were rescued."""
        return [row.op for row in list(self.tallies)]

    def report(self, origin: Origin) -> Report:
        seconds = 0.0
        if self.began is not None:
            seconds = (self.ended or time.perf_counter()) - self.began
        unmatched = [name for name, matched in self.matched.items() if not matched]
        records = [tally.record() for tally in self.tallies.values()]
        return Report(records, unmatched, seconds, self.failures.values(), origin)
