"""Learning of each library that the process loads, however it loads it.

The loader keeps a list of its libraries, oldest first. We keep a marker at the end of that list, so
one word of memory tells whether anything has been loaded since:

    program -> ... -> libtorch.so -> the marker -> null

`dl_iterate_phdr` would walk the list under the loader's lock. But a Python callback can lose the
GIL there, to a thread that then waits for that lock, and both would hang.
"""

import contextlib
import ctypes
import mmap
import os
from typing import Callable, Optional

from .libraries import PATH_MAX, Library, LinkMap, libc

# The marker must be a library that nobody else wants. This tiny one comes with glibc, and has no
# effect unless it is preloaded. Where it is missing, we hold on to the newest library instead.
_MARKER = "libBrokenLocale.so.1"
_MOST_TRIES = 20
_MOST_LIBRARIES = 2000


class Memory:
    """Reads memory that another thread may free, through a pipe, so that a read cannot crash."""

    def __init__(self) -> None:
        self._ends = os.pipe()

    def close(self) -> None:
        for end in self._ends:
            os.close(end)

    def read(self, address: int, size: int) -> bytes:
        """Return `size` bytes from the address, or fewer if they cannot be read."""
        count = libc().write(self._ends[1], ctypes.c_void_p(address), ctypes.c_size_t(size))
        return os.read(self._ends[0], count) if count > 0 else b""

    def path_at(self, address: int) -> str:
        text = b""
        while b"\0" not in text and len(text) < PATH_MAX:
            start = address + len(text)
            left_in_page = mmap.PAGESIZE - start % mmap.PAGESIZE  # The next page may be unmapped.
            text += self.read(start, min(256, left_in_page)) or b"\0"
        return os.fsdecode(text.partition(b"\0")[0])


def _library_after(last: Library, memory: Memory) -> Optional[Library]:
    """Return the next library, kept loaded, or None if there is none or the list is changing."""
    first = address = last.link.next
    before = ctypes.addressof(last.link)
    for _ in range(_MOST_TRIES):
        data = memory.read(address or 0, ctypes.sizeof(LinkMap))
        if len(data) < ctypes.sizeof(LinkMap):
            break
        link = LinkMap.from_buffer_copy(data)
        path = memory.path_at(link.path or 0)
        library = Library.if_loaded(path) if path else None
        if library is not None:
            # What we read may have been garbage, so the library itself must agree with it.
            if library.link.previous == before and last.link.next == first:
                return library
            library.release()
            break
        before, address = address, link.next  # The kernel's own library may have no path.
    return None


class Loads:
    """Finds newly loaded libraries. `are_unseen`, which is cheap to test, says if there are any."""

    def __init__(self) -> None:
        self.are_unseen: object = True
        self._last = Library.if_loaded("")  # The newest library that we have seen, kept loaded.
        self._is_visiting = False

    def visit(self, examine: Callable[[Library], None]) -> bool:
        """Give `examine` each library that is new, or loaded anew. False if that cannot be done."""
        if self._last is None:
            self.are_unseen = False
            return False
        if self._is_visiting:  # A signal's handler or a log's sink has called an op.
            return True
        self.are_unseen = True  # The word of memory that was tested is about to be freed.
        try:
            self._is_visiting = True
            with contextlib.closing(Memory()) as memory:
                self._move_marker(examine, memory)
        except OSError:  # The process has too many files open. The next op tries again.
            pass
        finally:
            self._is_visiting = False
        return True

    def _move_marker(self, examine: Callable[[Library], None], memory: Memory) -> None:
        """Go to the end of the list, which unloads the marker, and load the marker there again."""
        self._advance(examine, memory)
        marker = Library.if_loaded(_MARKER, may_load=True)
        try:
            last = self._advance(examine, memory)
        finally:
            if marker is not None:
                marker.release()
        word = ctypes.addressof(last.link) + LinkMap.next.offset
        self.are_unseen = ctypes.c_void_p.from_address(word)

    def _advance(self, examine: Callable[[Library], None], memory: Memory) -> Library:
        """Examine the libraries after the last that we saw, and hold on to the newest instead."""
        assert self._last is not None
        failures = seen = 0  # Each has a limit, since another thread may keep changing the list.
        while self._last.link.next and failures < _MOST_TRIES and seen < _MOST_LIBRARIES:
            spare = _library_after(self._last, memory)
            if spare is None:
                failures += 1
                continue
            seen += 1
            try:
                examine(spare)
                spare, self._last = self._last, spare
            finally:
                spare.release()
        return self._last


loads = Loads()
