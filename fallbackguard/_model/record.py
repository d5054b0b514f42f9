"""The records that a report is made of.

Released pickles hold each record's fields by position. So a new field must come last, and have a
default.
"""

import re
from typing import Any, Dict, NamedTuple, Tuple, Union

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


def shapes_text(shapes: Shapes) -> str:
    """A phrase such as "input shapes 2x3, scalar", or "" for no shapes."""
    if not shapes:
        return ""
    listed = ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)
    noun = "shapes" if len(shapes) > 1 else "shape"
    return f"input {noun} {listed}"
