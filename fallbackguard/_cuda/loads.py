"""Learning of each library that the process loads, however it loads it.

The loader keeps a list of its libraries, oldest first. We keep a marker at the end of that list, so
one word of memory tells whether anything has been loaded since:

    program -> ... -> libtorch.so -> the marker -> null

`dl_iterate_phdr` would walk the list under the loader's lock. But a Python callback can lose the
GIL there, to a thread that then waits for that lock, and both would hang.
"""

import ctypes
import mmap
import os
from typing import Callable, List, Optional, Tuple

from .._compat.interrupts import bracket, ignoring
from .libraries import Library, LinkMap, libc

# The marker must be a library that nobody else wants. This tiny one comes with glibc, and has no
# effect unless it is preloaded. Where it is missing, we hold on to the newest library instead.
_MARKER = "libBrokenLocale.so.1"
_MOST_WALKS = 20
_MOST_LIBRARIES = 10000
_MOST_PATH_BYTES = 4096

Listed = Tuple[int, str]  # The address of a library's `LinkMap`, and its path.


class _Memory:
    """Reads memory that another thread may free. It goes through a pipe, which cannot crash."""

    def __init__(self) -> None:
        self._ends: Tuple[int, ...] = ()

    def open(self) -> None:
        self._ends = os.pipe()

    def close(self) -> None:
        ends, self._ends = self._ends, ()
        for end in ends:
            os.close(end)

    def read(self, address: int, size: int) -> bytes:
        """These bytes, or fewer if they cannot be read."""
        count = libc().write(self._ends[1], ctypes.c_void_p(address), ctypes.c_size_t(size))
        return os.read(self._ends[0], count) if count > 0 else b""

    def path_at(self, address: int) -> str:
        text = b""
        while b"\0" not in text and len(text) < _MOST_PATH_BYTES:
            start = address + len(text)
            left_in_page = mmap.PAGESIZE - start % mmap.PAGESIZE  # The next may not be there.
            text += self.read(start, min(256, left_in_page)) or b"\0"
        return os.fsdecode(text.partition(b"\0")[0])


def _walk(memory: _Memory, first: Library) -> List[Listed]:
    """The libraries after `first`. If one is being unloaded, the rest may be garbage."""
    found: List[Listed] = []
    address = first.link.next
    while address and len(found) < _MOST_LIBRARIES:
        data = memory.read(address, ctypes.sizeof(LinkMap))
        if len(data) < ctypes.sizeof(LinkMap):
            break
        link = LinkMap.from_buffer_copy(data)
        found.append((address, memory.path_at(link.path or 0)))
        address = link.next
    return found


def _listed_after(first: Library) -> List[Listed]:
    """The libraries after `first`, once two walks agree. If none do, a later search tries again."""
    memory = _Memory()

    def agreed() -> List[Listed]:
        before = _walk(memory, first)
        for _ in range(_MOST_WALKS):
            now = _walk(memory, first)
            if now == before:
                return now
            before = now
        return []

    with ignoring(OSError):  # The process may have too many files open.
        return bracket(memory.open, agreed, memory.close)
    return []


class Loads:
    """`are_unseen` is true while `visit` has something to visit. It costs next to nothing."""

    def __init__(self) -> None:
        self.are_unseen: object = True
        self._last: Optional[Library] = None  # The newest that we have seen. It is kept loaded.

    def visit(self, examine: Callable[[Library], None]) -> bool:
        """Give `examine` each library that is new, or loaded anew. False if that cannot be done."""
        last = self._last = self._last or Library.if_loaded("")
        if last is None:
            self.are_unseen = False
            return False
        self.are_unseen = True  # The word that it stood for is about to be freed.
        last = self._advance(last, examine)
        marker = Library.if_loaded(_MARKER, may_load=True)
        if marker is not None:
            try:
                last = self._advance(last, examine)
            finally:
                marker.release()
        word = ctypes.addressof(last.link) + LinkMap.next.offset
        self.are_unseen = ctypes.c_void_p.from_address(word)
        return True

    def _advance(self, last: Library, examine: Callable[[Library], None]) -> Library:
        """Examine the libraries after `last`, and hold on to the newest in its place."""
        for address, path in _listed_after(last):
            library = Library.if_loaded(path)
            if library is None:
                continue
            spare = library
            try:
                if ctypes.addressof(library.link) == address:
                    examine(library)
                    spare, last, self._last = last, library, library
            finally:
                spare.release()
        return last


loads = Loads()
