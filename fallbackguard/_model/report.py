"""The report: what fell back, and what could not.

Pickles of release 0.2.0 look for `Site` and `Unrescued` in this module.
"""

from typing import Any, Dict, Iterable, Iterator, List, Tuple, Union

from .record import Record, Site, Unrescued, shapes_text
from .text import printable, wrapped

_NAME_WIDTH = 27  # The width of the table's first column.
_ROUTE_WIDTH = 8


def _scaled(value: float, units: Tuple[str, ...]) -> str:
    """Format a value that is in the first of `units`, each of which is 1000 of the one before."""
    while value >= 1000 and len(units) > 1:
        value /= 1000
        units = units[1:]
    decimals = 1 if value < 100 else 0
    return f"{value:.{decimals}f} {units[0]}"


def _columns(name: str, route: str, *figures: object) -> str:
    """One line of the table. The figures are calls, transfer, compute, moved and share."""
    left = f"{name:<{_NAME_WIDTH}} {route:<{_ROUTE_WIDTH}}"
    return "{} {:>7} {:>9} {:>9} {:>8} {:>6}".format(left, *figures)


class Report:
    """The records of the ops that fell back, costliest first.

    `failures` are those that were not rescued, and `unmatched` the `force` or `exclude` names that
    no op had.
    """

    __module__ = "fallbackguard"
    failures: Tuple[Unrescued, ...] = ()  # An earlier release's pickle has none.

    def __init__(
        self,
        records: Iterable[Record],
        unmatched: Iterable[str],
        seconds: float,
        failures: Iterable[Unrescued] = (),
    ) -> None:
        shared = (r._replace(share=r.seconds / seconds if seconds else 0.0) for r in records)
        self._records = tuple(sorted(shared, key=lambda record: -record.seconds))
        self.unmatched = tuple(sorted(unmatched))
        self.seconds = seconds
        self.failures = tuple(failures)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        return self._records[index]

    def to_dict(self) -> Dict[str, Any]:
        """The whole report, in the types that JSON has."""
        return {
            "version": 1,
            "seconds": self.seconds,
            "records": [record.to_dict() for record in self],
            "failures": [dict(failure._asdict()) for failure in self.failures],
            "unmatched": list(self.unmatched),
        }

    def _row(self, name: str, route: str, cost: Union[Record, Site], indent: str = "") -> List[str]:
        """A row of the table. A name that does not fit goes on lines of its own, above."""
        transfer = _scaled(cost.transfer_seconds * 1000, ("ms", "s"))
        compute = _scaled(cost.compute_seconds * 1000, ("ms", "s"))
        moved = _scaled(cost.bytes_moved, ("B", "kB", "MB", "GB", "TB", "PB"))
        seconds = cost.transfer_seconds + cost.compute_seconds
        share = seconds / self.seconds if self.seconds else 0
        figures = (cost.calls, transfer, compute, moved, f"{share:.0%}")
        label = indent + printable(name)
        if len(label) <= _NAME_WIDTH:
            return [_columns(label, route, *figures)]
        if not route and len(label) <= _NAME_WIDTH + 1 + _ROUTE_WIDTH:
            return [label + _columns("", "", *figures)[len(label) :]]
        return [*wrapped(name, indent), _columns("", route, *figures)]

    def _lines_of(self, record: Record) -> Iterator[str]:
        """A record's row, its reason and its sites. Only several sites get rows of their own."""
        yield from self._row(record.op, record.route, record)
        yield from wrapped(": ".join(filter(None, (record.reason, record.error))), "  ")
        yield from wrapped(record.inputs(), "  ")
        where = None
        # A record that release 0.1.0 pickled has no sites.
        for site in record.sites or [Site(record.where, record.shapes, 0, 0.0, 0.0, 0)]:
            if site.where != where:
                where = site.where
                yield f"  at {printable(where)}"
            label = shapes_text(site.shapes)
            if not label and record.shapes:
                label = "other sizes"
            if len(record.sites) > 1:
                yield from self._row(label, "", site, "    ")
            else:
                yield from wrapped(label, "    ")
        if record.unused_stand_in:
            yield '  a faster way exists: prefer="gpu" would keep this op on the GPU'

    def __repr__(self) -> str:
        lines = []
        if self._records:
            lines.append(_columns("op", "route", "calls", "transfer", "compute", "moved", "share"))
        elif not self.failures:
            lines.append("fallbackguard: no op fell back.")
        for record in self:
            lines += self._lines_of(record)
        for failure in self.failures:
            times = "once" if failure.calls == 1 else f"{failure.calls} times"
            lines += wrapped(f"NOT RESCUED: {failure.op}, {times}")
            lines.append(f"  at {printable(failure.where)}")
            for line in failure.error.splitlines():
                lines += wrapped(line.strip(), "  ")
        for name in self.unmatched:
            lines += wrapped(f"{name!r} was forced or excluded, but no op of that name ran.")
        if self.unmatched:
            lines.append("  torch's ops inside a guarded function do not count: that is one op.")
        return "\n".join(lines)
