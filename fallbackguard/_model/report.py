"""The records of what fell back and of what could not, and their table."""

import re
import textwrap
from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Tuple

WIDTH = 80
Shapes = Tuple[Tuple[int, ...], ...]


class Site(NamedTuple):
    """What the calls from one line of the user's cost, for inputs of one size."""

    where: str
    shapes: Shapes  # Empty for a line's further sizes, which are counted together.
    calls: int
    transfer_seconds: float
    compute_seconds: float
    bytes_moved: int


class Record(NamedTuple):
    """One op that fell back, for one device, dtype, set of options and route."""

    op: str
    route: str  # "cpu", "relaunch", or "gpu" for a stand-in.
    reason: str  # The kind of failure, or "forced".
    calls: int
    device: str
    dtype: str
    options: Tuple[str, ...]
    shapes: Shapes  # Of the first call.
    where: str  # The user's line, for the first call.
    error: str  # What CUDA said, or "" if the GPU was not tried.
    unused_stand_in: bool  # prefer="gpu" would have kept this op on the GPU.
    transfer_seconds: float
    compute_seconds: float
    bytes_moved: int
    share: float = 0.0  # Of the time since guarding began.
    kernel: str = ""  # The extension's kernel that was refused, if the launch watch saw it.
    library: str = ""
    registers: int = 0  # For each thread: what the kernel wanted, and what its relaunch may use.
    register_cap: int = 0
    sites: Tuple[Site, ...] = ()

    @staticmethod
    def first(**fields: Any) -> "Record":
        """One with nothing counted yet."""
        empty: Any = {"options": (), "shapes": (), "where": "", "unused_stand_in": False}
        empty.update(calls=0, transfer_seconds=0.0, compute_seconds=0.0, bytes_moved=0)
        return Record(**{**empty, **fields})

    @property
    def seconds(self) -> float:
        return self.transfer_seconds + self.compute_seconds

    def plus(self, later: "Record") -> "Record":
        tally = Tally(self)
        for site in (*self.sites, *later.sites):
            tally.add(site)
        return tally.record()

    def to_dict(self) -> Dict[str, Any]:
        def with_lists(part: Any) -> Dict[str, Any]:
            return dict(part._asdict(), shapes=[list(shape) for shape in part.shapes])

        sites = list(map(with_lists, self.sites))
        return dict(with_lists(self), options=list(self.options), sites=sites)

    def inputs(self) -> str:
        if self.route == "relaunch":
            wanted = f"wanted {self.registers} registers, and " if self.registers else ""
            return f"{self.kernel} {wanted}is capped at {self.register_cap} on {self.device}"
        return f"{self.dtype} on {self.device}"


class Unrescued(NamedTuple):
    """A failure that reached the program as an exception."""

    op: str
    where: str
    error: str  # The exception's message, with its cure.
    calls: int = 1

    def key(self) -> Tuple[str, ...]:
        """Equal for the same trouble, though sizes and counts in its message differ."""
        return (self.op, self.where, re.sub(r"\d+", "", self.error))


Record.__module__ = "fallbackguard"


class Tally:
    """A record that is still being counted."""

    MOST_SIZES = 8  # For each line. A program may have inputs of any number of sizes.

    def __init__(self, first: Record) -> None:
        self.first = first
        self._lines: Dict[str, Dict[Shapes, List[Any]]] = {}

    def add(self, site: Site) -> None:
        sizes = self._lines.setdefault(site.where, {})
        shapes = site.shapes if site.shapes in sizes or len(sizes) < self.MOST_SIZES else ()
        totals = sizes.setdefault(shapes, [0, 0.0, 0.0, 0])
        for place, amount in enumerate(site[2:]):
            totals[place] += amount

    def record(self) -> Record:
        sites = [
            Site(where, shapes, *totals)
            for where, sizes in self._lines.items()
            for shapes, totals in sizes.items()
        ]
        totals: Any = {
            name: sum(getattr(site, name) for site in sites) for name in Site._fields[2:]
        }
        return self.first._replace(sites=tuple(sites), **totals)


def printable(text: str) -> str:
    """Keep names and paths from moving the cursor or forging a line of the log."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def wrapped(text: str, indent: str = "") -> List[str]:
    """A path may hold spaces, so nothing is broken from the first slash to the file's suffix."""
    text = printable(text)
    start, end = text.find("/"), text.rfind("/")
    if start >= 0:
        suffix = text.find(".", end)
        end = suffix if suffix >= 0 else end
        text = text[:start] + text[start:end].replace(" ", "\0") + text[end:]
    lines = textwrap.wrap(
        text,
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_on_hyphens=False,
        break_long_words=False,
    )
    return [line.replace("\0", " ") for line in lines]


def shapes_text(shapes: Shapes) -> str:
    listed = ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)
    return f"input shape{'s' * (len(shapes) > 1)} {listed}" if shapes else ""


def _scaled(value: float, units: Tuple[str, ...]) -> str:
    while value >= 1000 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{value:.{1 if value < 100 else 0}f} {units[0]}"


_ROW = "{:<27} {:<8} {:>7} {:>9} {:>9} {:>8} {:>6}".format


class Report:
    """Records, costliest first.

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
        return {
            "version": 1,
            "seconds": self.seconds,
            "records": [record.to_dict() for record in self],
            "failures": [dict(failure._asdict()) for failure in self.failures],
            "unmatched": list(self.unmatched),
        }

    def _row(self, name: str, route: str, cost: Any, indent: str = "") -> List[str]:
        times = (cost.transfer_seconds, cost.compute_seconds)
        transfer, compute = (_scaled(seconds * 1000, ("ms", "s")) for seconds in times)
        moved = _scaled(cost.bytes_moved, ("B", "kB", "MB", "GB", "TB", "PB"))
        share = f"{sum(times) / self.seconds if self.seconds else 0:.0%}"
        figures, label = (cost.calls, transfer, compute, moved, share), indent + printable(name)
        if len(label) <= 27:
            return [_ROW(label, route, *figures)]
        if len(label) <= 36 and not route:
            return [label + _ROW("", "", *figures)[len(label) :]]
        return [*wrapped(name, indent), _ROW("", route, *figures)]

    def _lines_of(self, record: Record) -> Iterator[str]:
        yield from self._row(record.op, record.route, record)
        yield from wrapped(": ".join(filter(None, (record.reason, record.error))), "  ")
        yield from wrapped(record.inputs(), "  ")
        where = None
        for site in record.sites or [Site(record.where, record.shapes, 0, 0.0, 0.0, 0)]:
            if site.where != where:
                where = site.where
                yield f"  at {printable(where)}"
            label = shapes_text(site.shapes) or ("other sizes" if record.shapes else "")
            yield from (
                self._row(label, "", site, "    ") if record.sites[1:] else wrapped(label, "    ")
            )
        if record.unused_stand_in:
            yield '  a faster way exists: prefer="gpu" would keep this op on the GPU'

    def __repr__(self) -> str:
        lines = [] if self.failures else ["fallbackguard: no op fell back."]
        if self._records:
            lines = [_ROW("op", "route", "calls", "transfer", "compute", "moved", "share")]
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
