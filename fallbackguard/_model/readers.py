"""Reading the state of objects that have no entries, such as buffers, files and iterators."""

import array
import io
import operator
import pickle
import zlib
from typing import Any, Callable, Optional

Reader = Callable[[Any], object]  # What it gives for an object changes if that object does.


def checksum(value: Any) -> object:
    view = memoryview(value)
    return view.shape, zlib.crc32(view if view.c_contiguous else view.tobytes())


def reader_of(value: Any) -> Optional[Reader]:
    """A reader for an object whose state is not in entries, if we know of one."""
    kind = type(value)
    if isinstance(value, (bytearray, array.array, memoryview)):
        return checksum
    if isinstance(value, io.IOBase):
        can_tell = not value.closed and value.readable() and value.seekable()
        return operator.methodcaller("seek", 0, io.SEEK_CUR) if can_tell else None
    if kind.__module__.partition(".")[0] in ("random", "numpy") and hasattr(kind, "shuffle"):
        return None if kind.__name__ == "SystemRandom" else pickle.dumps
    if kind.__module__ == "builtins" and hasattr(kind, "__length_hint__"):
        return operator.length_hint
    return None
