"""The decisions file on disk: reading it safely, and adding to it without losing anything."""

import contextlib
import json
import os
import re
import stat
import textwrap
import time
from typing import Any, Dict, Iterable, Iterator, List, Tuple

from .._model.failures import LAUNCH, PATTERN

FORMAT = "fallbackguard-decisions"
VERSION = 1
MAX_BYTES = 2**20
LOCK_SECONDS = 10
_MARK = "\ufeff"
_EMPTY = json.dumps({"format": FORMAT, "version": VERSION, "decisions": []}, indent=1) + "\n"
_REASONS = (LAUNCH, "no_kernel", PATTERN)
_FIELDS = (("op", str), ("dtype", str), ("options", list), ("reason", str), ("environment", dict))


class UnusableFile(Exception):
    """The message names the file and the cause."""


def _without_repeats(pairs: List[Tuple[str, Any]]) -> Dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):  # Rewriting the file would drop one of the two.
        raise ValueError("an object has the same field twice")
    return fields


def _check(document: Any) -> None:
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
    """The file's text, with any byte order mark, and its encoding."""
    data = b""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a regular file")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES} bytes")
    encoding = json.detect_encoding(data).replace("-sig", "")
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if data.startswith(b"\xff") else "-be"
    return data.decode(encoding, "surrogatepass"), encoding


def _load(path: str) -> Tuple[Dict[str, Any], str, str]:
    try:
        text, encoding = read_text(path)
        text = text if text.strip(_MARK + " \t\r\n") else _EMPTY
        document = json.loads(text.lstrip(_MARK), object_pairs_hook=_without_repeats)
        _check(document)
        return document, text, encoding
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnusableFile(f"Cannot use {path}: it is not valid JSON ({error}).") from None
    except (OSError, ValueError) as error:
        raise UnusableFile(f"Cannot use {path}: {error}.") from None


def read(path: str) -> Dict[str, Any]:
    return _load(path)[0]


def _with_entries(text: str, entries: List[Dict[str, Any]]) -> str:
    """Every character of the user's stays: a parser would turn 4.10 into 4.1."""
    decode, name, at = json.JSONDecoder().raw_decode, None, text.index("{")
    while name != "decisions":
        name, at = decode(text, text.index('"', at))
        _, at = decode(text, at + len(re.split(r"[^\s:]", text[at:], maxsplit=1)[0]))
    head, tail = text[: at - 1].rstrip(), text[at - 1 :]
    added = ",\n".join(textwrap.indent(json.dumps(entry, indent=1), "  ") for entry in entries)
    added = f"{'' if head.endswith('[') else ','}\n{added}\n " if entries else ""
    return head + (added.replace("\n", "\r\n") if "\r\n" in text else added) + tail


@contextlib.contextmanager
def locked(folder: str) -> Iterator[int]:
    """Lock the folder: the file itself is replaced, and a killed process's flock ends with it."""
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
    try:
        os.fchown(descriptor, before.st_uid, before.st_gid)
    except OSError:
        return os.fstat(descriptor)[4:6] == before[4:6]
    return True


def replace(path: str, data: bytes, syncs: bool = True) -> None:
    """In one step, unless only writing in place can keep the file's owner."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.tmp")  # One name, so that kills leave no pile behind.
    before = os.stat(path) if os.path.exists(path) else None
    if before and not before.st_mode & 0o222:
        raise PermissionError("it is read-only")
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        with open(draft, "xb") as file:
            in_place = before and not _keeps_owner(file.fileno(), before)
            if before:
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
            file.write(data)  # In either case, since it shows that the disk has room.
            file.flush()
            if syncs:
                os.fsync(file.fileno())
        if not in_place:
            return os.replace(draft, path)
        os.unlink(draft)
        with open(path, "r+b") as file:
            file.write(data)
            file.truncate()
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def add(path: str, entries: Iterable[Dict[str, Any]]) -> None:
    target = os.path.realpath(path)
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with locked(os.path.dirname(target)) as folder:
            document, text, encoding = _load(path)
            new: List[Dict[str, Any]] = []
            new.extend(entry for entry in entries if entry not in document["decisions"] + new)
            if not new and os.path.exists(target):
                return
            data = _with_entries(text, new).encode(encoding, "surrogatepass")
            if len(data) > MAX_BYTES:
                raise OSError(f"it would pass the limit of {MAX_BYTES} bytes")
            replace(target, data)
            os.fsync(folder)
    except (OSError, ImportError) as error:
        raise UnusableFile(f"Cannot write {path}: {error}.") from None
