"""The records of what fell back and of what could not, and their table.

Released pickles name `Site` and `Unrescued` in this module, and hold each record's fields by
position. So the classes must stay here, and a new field must come last and have a default.
"""

import re
import textwrap
from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Tuple, Union

WIDTH = 80
_NAME_WIDTH = 27  # The width of the table's first column.
_ROUTE_WIDTH = 8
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
    block: Tuple[int, ...] = ()  # For a narrowed kernel: the x, y and z that were refused,
    narrowed_block: Tuple[int, ...] = ()  # and those that it is launched with.

    @staticmethod
    def first(**fields: Any) -> "Record":
        """Make a record with nothing counted yet."""
        empty: Dict[str, Any] = {
            "options": (),
            "shapes": (),
            "where": "",
            "unused_stand_in": False,
            "calls": 0,
            "transfer_seconds": 0.0,
            "compute_seconds": 0.0,
            "bytes_moved": 0,
        }
        return Record(**{**empty, **fields})

    @property
    def seconds(self) -> float:
        """The time spent on transfers and computing together."""
        return self.transfer_seconds + self.compute_seconds

    def plus(self, later: "Record") -> "Record":
        """This record, with the calls of a later record of the same op counted too."""
        tally = Tally(self)
        for site in (*self.sites, *later.sites):
            tally.add(site)
        return tally.record()

    def to_dict(self) -> Dict[str, Any]:
        """The fields, in the types that JSON has."""

        def with_lists(part: Union[Record, Site]) -> Dict[str, Any]:
            return dict(part._asdict(), shapes=[list(shape) for shape in part.shapes])

        sites = list(map(with_lists, self.sites))
        blocks = {"block": list(self.block), "narrowed_block": list(self.narrowed_block)}
        return dict(with_lists(self), options=list(self.options), sites=sites, **blocks)

    def inputs(self) -> str:
        """A phrase for the dtype and device or, after a relaunch, for what became of the kernel."""
        if self.narrowed_block:
            old, new = _block_text(self.block), _block_text(self.narrowed_block)
            return f"{self.kernel} is narrowed from {old} to {new} threads a block on {self.device}"
        if self.route == "relaunch":
            wanted = f"wanted {self.registers} registers, and " if self.registers else ""
            return f"{self.kernel} {wanted}is capped at {self.register_cap} on {self.device}"
        return f"{self.dtype} on {self.device}"


def _block_text(block: Tuple[int, ...]) -> str:
    """A phrase such as "512" or "32x8", without the sides of 1 at its end."""
    return re.sub(r"(x1)+$", "", "x".join(map(str, block)))


class Unrescued(NamedTuple):
    """A failure that reached the program as an exception."""

    op: str
    where: str
    error: str  # The exception's message, with its cure.
    calls: int = 1

    def key(self) -> Tuple[str, ...]:
        """A value that is equal for repeats of a failure, whatever numbers their messages hold."""
        return (self.op, self.where, re.sub(r"\d+", "", self.error))


Record.__module__ = "fallbackguard"  # Pickles name the class by its public home.


class _Totals:
    """The running sums of one `Site`."""

    __slots__ = ("calls", "transfer_seconds", "compute_seconds", "bytes_moved")

    def __init__(self) -> None:
        self.calls = 0
        self.transfer_seconds = 0.0
        self.compute_seconds = 0.0
        self.bytes_moved = 0


class Tally:
    """A record that is still being counted."""

    MOST_SIZES = 8  # For each line. A program may have inputs of any number of sizes.

    def __init__(self, first: Record) -> None:
        self.first = first
        self._lines: Dict[str, Dict[Shapes, _Totals]] = {}

    def add(self, site: Site) -> None:
        """Count a site's calls. A line's sizes beyond `MOST_SIZES` are counted together."""
        sizes = self._lines.setdefault(site.where, {})
        shapes = site.shapes
        if shapes not in sizes and len(sizes) >= self.MOST_SIZES:
            shapes = ()
        totals = sizes.get(shapes)
        if totals is None:
            totals = sizes[shapes] = _Totals()
        totals.calls += site.calls
        totals.transfer_seconds += site.transfer_seconds
        totals.compute_seconds += site.compute_seconds
        totals.bytes_moved += site.bytes_moved

    def record(self) -> Record:
        """The first record, with the sites and sums so far."""
        sites = [
            Site(where, shapes, t.calls, t.transfer_seconds, t.compute_seconds, t.bytes_moved)
            for where, sizes in self._lines.items()
            for shapes, t in sizes.items()
        ]
        return self.first._replace(
            sites=tuple(sites),
            calls=sum(site.calls for site in sites),
            transfer_seconds=sum(site.transfer_seconds for site in sites),
            compute_seconds=sum(site.compute_seconds for site in sites),
            bytes_moved=sum(site.bytes_moved for site in sites),
        )


def printable(text: str) -> str:
    """Escape control characters, so that no name can move the cursor or forge a line of the log."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def wrapped(text: str, indent: str = "") -> List[str]:
    """Break text into printable lines of at most `WIDTH`, but keep a path whole.

    A path may hold spaces, so nothing is broken from the first slash to the file's suffix.
    """
    text = printable(text)
    start = text.find("/")
    if start >= 0:
        last_slash = text.rfind("/")
        suffix = text.find(".", last_slash)
        end = suffix if suffix >= 0 else last_slash
        # A NUL stands for each space while the text is wrapped. `printable` has left no other.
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
    """A phrase such as "input shapes 2x3, scalar", or "" for no shapes."""
    if not shapes:
        return ""
    listed = ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)
    noun = "shapes" if len(shapes) > 1 else "shape"
    return f"input {noun} {listed}"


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
