"""Making any text fit for a terminal or a log."""

import textwrap
from typing import Iterable, List

WIDTH = 80
_MOST_NAMES = 3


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


def some_of(names: Iterable[str], noun: str) -> str:
    """A phrase such as "a, b, c and 9 more layers", with no name in it twice."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) <= _MOST_NAMES + 1:
        return ", ".join(distinct)
    return f"{', '.join(distinct[:_MOST_NAMES])} and {len(distinct) - _MOST_NAMES} more {noun}s"
