"""The decisions file on disk: reading it safely, and adding to it without losing anything."""

import contextlib
import json
import os
import stat
import time
from typing import Any, Dict, Iterable, Iterator, List, Tuple

from .._model.failures import LAUNCH, PATTERN

FORMAT = "fallbackguard-decisions"
VERSION = 1
MAX_BYTES = 2**20
LOCK_SECONDS = 10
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


def read(path: str) -> Dict[str, Any]:
    try:
        data = b""
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise ValueError("it is not a regular file")
            with open(path, "rb") as file:
                data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES} bytes")
        if not data.strip():
            return {"format": FORMAT, "version": VERSION, "decisions": []}
        # Given bytes, json finds UTF-8, UTF-16 and byte order marks by itself.
        document = json.loads(data, object_pairs_hook=_without_repeats)
        _check(document)
        return document
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UnusableFile(f"Cannot use {path}: it is not valid JSON ({error}).") from None
    except (OSError, ValueError) as error:
        raise UnusableFile(f"Cannot use {path}: {error}.") from None


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[int]:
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


def _replace(path: str, data: bytes) -> None:
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{name}.tmp")  # One name, so that kills leave no pile behind.
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                mode = stat.S_IMODE(os.stat(path).st_mode)
                if not mode & 0o222:
                    raise PermissionError("it is read-only")
                os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def add(path: str, entries: Iterable[Dict[str, Any]]) -> None:
    target = os.path.realpath(path)
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with _locked(os.path.dirname(target)) as folder:
            document = read(path)
            stored = document["decisions"]
            before = len(stored)
            stored.extend(entry for entry in entries if entry not in stored)
            if len(stored) == before and os.path.exists(target):
                return
            data = (json.dumps(document, indent=1) + "\n").encode()
            if len(data) > MAX_BYTES:
                raise OSError(f"it would pass the limit of {MAX_BYTES} bytes")
            _replace(target, data)
            os.fsync(folder)
    except (OSError, ImportError) as error:
        raise UnusableFile(f"Cannot write {path}: {error}.") from None
