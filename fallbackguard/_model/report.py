"""The records of what fell back, and their table."""

import textwrap
from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Tuple

WIDTH = 80


class Record(NamedTuple):
    """One op that fell back, for one device, dtype, set of options and route."""

    op: str
    route: str  # "cpu", "relaunch", or "gpu" for a stand-in.
    reason: str  # The kind of failure, or "forced".
    calls: int
    device: str
    dtype: str
    options: Tuple[str, ...]
    shapes: Tuple[Tuple[int, ...], ...]  # Of the first call.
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

    @staticmethod
    def first(**fields: Any) -> "Record":
        """One with nothing counted yet."""
        empty: Any = {"options": (), "shapes": (), "unused_stand_in": False, "calls": 0}
        empty.update(transfer_seconds=0.0, compute_seconds=0.0, bytes_moved=0)
        return Record(**{**empty, **fields})

    @property
    def seconds(self) -> float:
        return self.transfer_seconds + self.compute_seconds

    def plus(self, later: "Record") -> "Record":
        return self._replace(
            calls=self.calls + later.calls,
            transfer_seconds=self.transfer_seconds + later.transfer_seconds,
            compute_seconds=self.compute_seconds + later.compute_seconds,
            bytes_moved=self.bytes_moved + later.bytes_moved,
        )

    def to_dict(self) -> Dict[str, Any]:
        shapes = [list(shape) for shape in self.shapes]
        return dict(self._asdict(), options=list(self.options), shapes=shapes)

    def inputs(self) -> str:
        if self.route == "relaunch":
            wanted = f"wanted {self.registers} registers, and " if self.registers else ""
            return f"{self.kernel} {wanted}is capped at {self.register_cap} on {self.device}"
        shapes = ", ".join("x".join(map(str, shape)) or "scalar" for shape in self.shapes)
        return f"{self.dtype} [{shapes}] on {self.device}"


def printable(text: str) -> str:
    """Keep names and paths from moving the cursor or forging a line of the log."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def wrapped(text: str, indent: str = "") -> List[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_on_hyphens=False,
    )


Record.__module__ = "fallbackguard"


def _scaled(value: float, units: Tuple[str, ...]) -> str:
    while value >= 1000 and len(units) > 1:
        value, units = value / 1000, units[1:]
    return f"{value:.{1 if value < 100 else 0}f} {units[0]}"


class Report:
    """Records, costliest first, and the `force` or `exclude` names that matched no op."""

    __module__ = "fallbackguard"

    def __init__(self, records: Iterable[Record], unmatched: Iterable[str], seconds: float) -> None:
        shared = (r._replace(share=r.seconds / seconds if seconds else 0.0) for r in records)
        self._records = tuple(sorted(shared, key=lambda record: -record.seconds))
        self.unmatched = tuple(sorted(unmatched))
        self.seconds = seconds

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
            "unmatched": list(self.unmatched),
        }

    def __repr__(self) -> str:
        row = "{:<27} {:<8} {:>7} {:>9} {:>9} {:>8} {:>6}".format
        lines = ["fallbackguard: no op fell back."]
        if self._records:
            lines = [row("op", "route", "calls", "transfer", "compute", "moved", "share")]
        for record in self:
            name = printable(record.op)
            if len(name) > 27:
                lines += wrapped(name)
                name = ""
            times = (record.transfer_seconds, record.compute_seconds)
            transfer, compute = (_scaled(s * 1000, ("ms", "s")) for s in times)
            moved = _scaled(record.bytes_moved, ("B", "kB", "MB", "GB", "TB", "PB"))
            share = f"{record.share:.0%}"
            lines.append(row(name, record.route, record.calls, transfer, compute, moved, share))
            lines += wrapped(record.inputs(), "  ")
            lines += wrapped(f"at {record.where}", "  ")
            lines += wrapped(": ".join(filter(None, (record.reason, record.error))), "  ")
            if record.unused_stand_in:
                lines.append('  a faster way exists: prefer="gpu" would keep this op on the GPU')
        for name in self.unmatched:
            lines += wrapped(f"{name!r} was forced or excluded, but no op of that name ran.")
        return "\n".join(lines)
