"""Reading what earlier releases stored: decisions files, and reports as JSON or as pickles."""

from typing import Any, Dict, Iterable, Set, Tuple

from .record import Record, Site


def old_options(layout: str, positions: Iterable[Tuple[int, str]]) -> Set[str]:
    """Return the further options that an entry from 0.1.0 or 0.2.0 may have for a call.

    Those releases kept the layout among the options, and wrote "2=False" for the third argument.
    `positions` pairs each positional argument's index with its option: (2, "align_corners=False").
    """
    options = {f"{index}={option.partition('=')[2]}" for index, option in positions}
    if layout:
        options.add(layout)
    return options


def sites_of(record: Record) -> Tuple[Site, ...]:
    """Return a record's sites. Release 0.1.0 kept none, so its whole record counts as one."""
    costs = (record.transfer_seconds, record.compute_seconds, record.bytes_moved)
    return record.sites or (Site(record.where, record.shapes, record.calls, *costs),)


def complete_pickle(attributes: Dict[str, Any]) -> Dict[str, Any]:
    """Fill in a pickled report's attributes. `failures` came in 0.2.0, and `origin` in 0.3.0."""
    return {"failures": (), "origin": {}, **attributes}


def complete_json(document: Dict[str, Any]) -> Dict[str, Any]:
    """Fill in a report's JSON. "failures" came in 0.2.0, and "origin" in 0.3.0."""
    return {"failures": [], "origin": {}, **document}
