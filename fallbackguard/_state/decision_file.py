"""The decisions file on disk: reading it safely, and adding to it without losing anything."""

import contextlib
import json
import os
import re
import stat
import textwrap
import time
from typing import Any, Dict, Iterable, Iterator, List, Tuple

from .._compat.interrupts import pass_on_interrupt
from .._model.failures import LAUNCH, PATTERN

Entry = Dict[str, Any]  # One decision: a JSON object with `_FIELDS`, and any that the user added.

FORMAT = "fallbackguard-decisions"
VERSION = 1
MAX_BYTES = 2**20
LOCK_SECONDS = 10
_MARK = "\ufeff"  # The byte order mark, with which some editors begin a file.
_EMPTY = json.dumps({"format": FORMAT, "version": VERSION, "decisions": []}, indent=1) + "\n"
_REASONS = (LAUNCH, "no_kernel", PATTERN)
_FIELDS = (("op", str), ("dtype", str), ("options", list), ("reason", str), ("environment", dict))


class UnusableFile(Exception):
    """A decisions file cannot be read or written. The message names the file and the cause."""


def _without_repeats(pairs: List[Tuple[str, object]]) -> Dict[str, object]:
    """Make a dict of a JSON object's fields, or raise ValueError if a name comes twice."""
    fields = dict(pairs)
    if len(fields) < len(pairs):  # Rewriting the file would drop one of the two.
        raise ValueError("an object has the same field twice")
    return fields


def _check(document: object) -> None:
    """Raise ValueError unless this parsed JSON is a decisions file that this release can read."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError('"version" must be a whole number, from 1')
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, from a newer fallbackguard, and this one reads "
            f"version {VERSION}: upgrade fallbackguard"
        )
    if not isinstance(document.get("decisions"), list):
        raise ValueError('"decisions" must be a list')
    for number, entry in enumerate(document["decisions"], 1):
        for field, kind in _FIELDS:
            if not isinstance(entry, dict) or not isinstance(entry.get(field), kind):
                raise ValueError(f'decision {number} needs "{field}", a {kind.__name__}')
        words = entry["options"] + list(entry["environment"].values())
        if not all(isinstance(word, str) for word in words):
            raise ValueError(f"decision {number}'s options and environment must hold strings")
        if entry["reason"] not in _REASONS:
            raise ValueError(f'decision {number}\'s "reason" must be one of {", ".join(_REASONS)}')


def read_text(path: str) -> Tuple[str, str]:
    """The file's text, with any byte order mark, and its encoding. A missing file is empty."""
    data = b""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a regular file")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES} bytes")
    # A codec that names its byte order leaves the mark in the text, so that a rewrite keeps it.
    encoding = json.detect_encoding(data).replace("-sig", "")
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if data.startswith(b"\xff") else "-be"
    return data.decode(encoding, "surrogatepass"), encoding


def _load(path: str) -> Tuple[Dict[str, Any], str, str]:
    """The checked document, its text and its encoding. A blank file has no decisions."""
    try:
        text, encoding = read_text(path)
        if not text.strip(_MARK + " \t\r\n"):
            text = _EMPTY
        document = json.loads(text.lstrip(_MARK), object_pairs_hook=_without_repeats)
        _check(document)
        return document, text, encoding
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnusableFile(f"Cannot use {path}: it is not valid JSON ({error}).") from None
    except (OSError, ValueError) as error:
        pass_on_interrupt(error)
        raise UnusableFile(f"Cannot use {path}: {error}.") from None


def read(path: str) -> Dict[str, Any]:
    """The file's checked document, or `UnusableFile`."""
    return _load(path)[0]


def _end_of_decisions(text: str) -> int:
    """The index of the bracket that closes the "decisions" list, in a checked document."""
    decode = json.JSONDecoder().raw_decode
    position = text.index("{")
    while True:  # Each round passes one top-level field: its name, its colon and its value.
        name, position = decode(text, text.index('"', position))
        colon = re.split(r"[^\s:]", text[position:], maxsplit=1)[0]
        _, position = decode(text, position + len(colon))
        if name == "decisions":
            return position - 1


def _with_entries(text: str, entries: List[Entry]) -> str:
    """The document's text, with these entries at the end of its "decisions".

    The text is spliced so that the user's own spelling stays: a parser would turn 4.10 into 4.1.
    """
    end = _end_of_decisions(text)
    head = text[:end].rstrip()
    added = ""
    if entries:
        comma = "" if head.endswith("[") else ","
        blocks = ",\n".join(textwrap.indent(json.dumps(entry, indent=1), "  ") for entry in entries)
        added = f"{comma}\n{blocks}\n "
    if "\r\n" in text:
        added = added.replace("\n", "\r\n")
    return head + added + text[end:]


@contextlib.contextmanager
def locked(folder: str) -> Iterator[int]:
    """Hold a folder's lock for a `with` block, whose value is the folder's descriptor.

    A lock on the file would be lost when the file is replaced. A killed process's lock is freed.
    """
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + LOCK_SECONDS
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError("another process holds its folder's lock") from None
                time.sleep(0.001)
        try:
            yield descriptor
        finally:  # Closing is not enough if a worker was forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def _keeps_owner(descriptor: int, before: os.stat_result) -> bool:
    """Try to give an open file the owner and group of `before`, and say whether it has them."""
    try:
        os.fchown(descriptor, before.st_uid, before.st_gid)
    except OSError as error:
        pass_on_interrupt(error)
        now = os.fstat(descriptor)
        return (now.st_uid, now.st_gid) == (before.st_uid, before.st_gid)
    return True


def replace(path: str, data: bytes, syncs: bool = True) -> None:
    """Replace a file's contents, and keep its owner and mode.

    A draft is renamed over the file in one step, unless only writing in place can keep the owner.
    """
    folder, name = os.path.split(path)
    # The draft always has the same name, so that killed processes leave no pile of drafts behind.
    draft = os.path.join(folder, f".{name}.tmp")
    before = os.stat(path) if os.path.exists(path) else None
    if before is not None and not before.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("it is read-only")
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        with open(draft, "xb") as file:
            in_place = False
            if before is not None:
                in_place = not _keeps_owner(file.fileno(), before)
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
            file.write(data)  # Even a draft that will not be used shows that the disk has room.
            file.flush()
            if syncs:
                os.fsync(file.fileno())
        if not in_place:
            os.replace(draft, path)
            return
        os.unlink(draft)
        with open(path, "r+b") as file:
            file.write(data)
            file.truncate()
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def add(path: str, entries: Iterable[Entry]) -> None:
    """Add the entries that the file lacks, and make the file if need be, or `UnusableFile`."""
    target = os.path.realpath(path)
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with locked(os.path.dirname(target)) as folder:
            document, text, encoding = _load(path)
            new: List[Entry] = []
            for entry in entries:
                if entry not in document["decisions"] and entry not in new:
                    new.append(entry)
            if not new and os.path.exists(target):
                return
            data = _with_entries(text, new).encode(encoding, "surrogatepass")
            if len(data) > MAX_BYTES:
                raise OSError(f"it would pass the limit of {MAX_BYTES} bytes")
            replace(target, data)
            os.fsync(folder)
    except (OSError, ImportError) as error:
        pass_on_interrupt(error)
        raise UnusableFile(f"Cannot write {path}: {error}.") from None
