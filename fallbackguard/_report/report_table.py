"""Text for a terminal or a log, and a report as a table with one row for each op and route."""

import textwrap
from typing import Dict, Iterable, Iterator, List, Mapping, Sequence, Tuple

from . import legacy
from .record import Record, Unrescued

WIDTH = 80
_MOST_NAMES = 3
_NAME_WIDTH = 27  # The width of the table's first column.
_ROUTE_WIDTH = 8
_MOST_PLACES = 3  # Of the user's lines, for each row.
# For merged reports, which of them had each row, failure and unmatched name. The keys are
# `Record.row`, `Unrescued.key` and a tuple of the name.
Sources = Mapping[Tuple[str, ...], Sequence[str]]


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
        # A NUL replaces each space while the text is wrapped. `printable` has left no other.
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


def some_of(names: Iterable[str], noun: str) -> str:
    """Return a phrase such as "a, b, c and 9 more layers", with no name in it twice."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) <= _MOST_NAMES + 1:
        return ", ".join(distinct)
    return f"{', '.join(distinct[:_MOST_NAMES])} and {len(distinct) - _MOST_NAMES} more {noun}s"


def _scaled(value: float, units: Tuple[str, ...]) -> str:
    """Format a value that is in the first of `units`, each of which is 1000 of the one before."""
    while value >= 1000 and len(units) > 1:
        value /= 1000
        units = units[1:]
    decimals = 1 if value < 100 else 0
    return f"{value:.{decimals}f} {units[0]}"


def _columns(name: str, route: str, *figures: object) -> str:
    """Format one line of the table. The figures are calls, transfer, compute, moved and share."""
    left = f"{name:<{_NAME_WIDTH}} {printable(route):<{_ROUTE_WIDTH}}"
    return "{} {:>7} {:>9} {:>9} {:>8} {:>6}".format(left, *figures)


def _row(records: List[Record]) -> List[str]:
    """Format the sums of one op and route. A name that does not fit gets its own lines, above."""
    name, route = records[0].row()
    figures = (
        sum(record.calls for record in records),
        _scaled(sum(record.transfer_seconds for record in records) * 1000, ("ms", "s")),
        _scaled(sum(record.compute_seconds for record in records) * 1000, ("ms", "s")),
        _scaled(sum(record.bytes_moved for record in records), ("B", "kB", "MB", "GB", "TB", "PB")),
        f"{sum(record.share for record in records):.0%}",
    )
    if len(printable(name)) <= _NAME_WIDTH:
        return [_columns(printable(name), route, *figures)]
    return [*wrapped(name), _columns("", route, *figures)]


def _places(records: List[Record]) -> Iterator[str]:
    """Yield the user's costliest lines, each with the layers that it reached."""
    seconds: Dict[str, float] = {}
    layers: Dict[str, List[str]] = {}
    for site in (site for record in records for site in legacy.sites_of(record)):
        cost = site.transfer_seconds + site.compute_seconds
        seconds[site.where] = seconds.get(site.where, 0.0) + cost
        layers.setdefault(site.where, []).append(site.layer)
    places = sorted(seconds, key=lambda where: -seconds[where])
    for where in places[:_MOST_PLACES]:
        yield f"  at {printable(where)}"
        if any(layers[where]):
            yield from wrapped(f"in {some_of(filter(None, layers[where]), 'layer')}", "    ")
    others = len(places) - _MOST_PLACES
    if others > 0:
        yield f"  and at {others} more {'line' if others == 1 else 'lines'}"


def _sources(names: Sequence[str]) -> List[str]:
    return wrapped(f"from {some_of(names, 'report')}", "  ") if names else []


def _distinct(texts: Iterable[str]) -> List[str]:
    return list(dict.fromkeys(texts))


def _details(records: List[Record]) -> Iterator[str]:
    """Yield the lines that say why the op fell back, where, and what would be faster."""
    causes: Dict[str, str] = {}
    for record in records:  # One error stands for its kind, since their numbers may differ.
        causes.setdefault(record.reason, ": ".join(filter(None, (record.reason, record.error))))
    for cause in causes.values():
        yield from wrapped(cause, "  ")
    yield from wrapped("; ".join(_distinct(record.inputs() for record in records)), "  ")
    yield from _places(records)
    if any(record.unused_stand_in for record in records):
        yield '  a faster way exists: prefer="gpu" would keep this op on the GPU'


def _cures(records: Sequence[Record]) -> Iterator[str]:
    """Yield each permanent cure once, under the ops that it is for."""
    ops: Dict[str, List[str]] = {}
    for record in records:
        if record.cure:
            ops.setdefault(record.cure, []).append(record.op)
    for cure, names in ops.items():
        yield from wrapped(f"Permanent cure for {', '.join(_distinct(names))}: {cure}.")


def lines_of(
    records: Sequence[Record],
    failures: Sequence[Unrescued],
    unmatched: Sequence[str],
    sources: Sources,
) -> Iterator[str]:
    """Yield the table's lines, from the costliest row."""
    if records:
        yield _columns("op", "route", "calls", "transfer", "compute", "moved", "share")
    elif not failures:
        yield "fallbackguard: no op fell back."
    rows: Dict[Tuple[str, ...], List[Record]] = {}
    for record in records:
        rows.setdefault(record.row(), []).append(record)
    for key in sorted(rows, key=lambda key: -sum(record.seconds for record in rows[key])):
        yield from _row(rows[key])
        yield from _sources(sources.get(key, ()))
        yield from _details(rows[key])
    yield from _cures(records)
    for failure in failures:
        times = "once" if failure.calls == 1 else f"{failure.calls} times"
        yield from wrapped(f"NOT RESCUED: {failure.op}, {times}")
        yield from _sources(sources.get(failure.key(), ()))
        yield f"  at {printable(failure.where)}"
        for line in failure.error.splitlines():
            if line.startswith('  {"op"'):  # An entry to paste must not break inside a string.
                yield printable(line)
            else:
                yield from wrapped(line.strip(), "  ")
    for name in unmatched:
        yield from wrapped(f"{name!r} was forced or excluded, but no op of that name ran.")
        yield from _sources(sources.get((name,), ()))
