"""The report: what fell back, and what could not."""

import copy
import platform
import time
from typing import Any, Dict, Iterable, Iterator, Mapping, Optional

from . import legacy
from .record import Record, Unrescued
from .report_table import lines_of

VERSION = 1  # Of the JSON. A new field needs no new version, since readers pass over it.
Origin = Dict[str, Any]  # What `origin_here` gives, or {} in a report from before 0.3.0.


def origin_here(is_guarded: bool, gpu: str, versions: Mapping[str, str]) -> Origin:
    """Return the origin of a report that is made now, on this host."""
    return {
        "host": platform.node(),
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "guarded": is_guarded,
        "gpu": gpu,
        "versions": dict(versions),
    }


class Report:
    """The records of the ops that fell back, costliest first.

    `failures` are those that were not rescued, and `unmatched` the `force` or `exclude` names that
    no op had. `origin` tells the host, GPU, versions and time.
    """

    __module__ = "fallbackguard"

    def __init__(
        self,
        records: Iterable[Record],
        unmatched: Iterable[str],
        seconds: float,
        failures: Iterable[Unrescued] = (),
        origin: Optional[Origin] = None,
    ) -> None:
        shared = (r._replace(share=r.seconds / seconds if seconds else 0.0) for r in records)
        self._records = tuple(sorted(shared, key=lambda record: -record.seconds))
        self.unmatched = tuple(sorted(unmatched))
        self.seconds = seconds
        self.failures = tuple(failures)
        self.origin = origin or {}

    def __setstate__(self, attributes: Dict[str, Any]) -> None:
        vars(self).update(legacy.complete_pickle(attributes))

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        return self._records[index]

    def to_dict(self) -> Dict[str, Any]:
        """Return the whole report, in the types that JSON has."""
        return {
            "version": VERSION,
            "origin": copy.deepcopy(self.origin),
            "seconds": self.seconds,
            "records": [record.to_dict() for record in self],
            "failures": [dict(failure._asdict()) for failure in self.failures],
            "unmatched": list(self.unmatched),
        }

    def __repr__(self) -> str:
        return "\n".join(lines_of(self._records, self.failures, self.unmatched, sources={}))
