"""Loaded libraries, and the import tables through which they call the CUDA runtime.

A table is read in memory. The file may have been replaced since it was loaded, and an address taken
from it would then be a wrong place to write to.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import struct
from typing import Any, Dict, Iterator, List, Optional, Tuple

_RTLD_DI_LINKMAP = 2
_PLTRELSZ, _STRTAB, _SYMTAB, _RELA, _RELASZ, _STRSZ, _JMPREL = 2, 5, 6, 7, 8, 10, 23
_RELACOUNT = 0x6FFFFFF9
_ENTRY_BYTES = 24  # Of a symbol, and of a relocation.
_P = ctypes.c_void_p


class _LinkMap(ctypes.Structure):
    _fields_ = [("base", _P), ("path", ctypes.c_char_p), ("dynamic", _P), ("next", _P)]


class _AddressInfo(ctypes.Structure):
    _fields_ = [("path", ctypes.c_char_p), ("base", _P), ("name", ctypes.c_char_p), ("start", _P)]


@functools.lru_cache(maxsize=None)
def _loader() -> Any:
    """It keeps the GIL, so no other thread of Python's is in the middle of an import."""
    loader = ctypes.PyDLL("libdl.so.2")
    loader.dlopen.restype = loader.dlsym.restype = _P
    return loader


def address_of(name: str, library: Optional["Library"] = None) -> Optional[int]:
    """Among the library and what it links to or, with none, among the process's global names."""
    return _loader().dlsym(library and library.handle, name.encode())


def symbol_at(address: int) -> Tuple[str, Optional[bytes]]:
    """The file that holds an address, and the exported name that starts there."""
    info = _AddressInfo()
    _loader().dladdr(_P(address), ctypes.byref(info))
    return os.fsdecode(info.path or b""), info.name if info.start == address else None


def permissions(start: int, size: int) -> str:
    """As /proc/self/maps spells them, or "" if this is not one mapping."""
    with open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            span, allowed = line.split()[:2]
            first, end = (int(edge, 16) for edge in span.split("-"))
            if first <= start and start + size <= end:
                return allowed
    return ""


def protect(address: int, access: int) -> None:
    libc = ctypes.PyDLL(None, use_errno=True)
    if libc.mprotect(_P(address & -mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE), access):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Slot:
    """The pointer that a library calls one imported function through."""

    def __init__(self, address: int) -> None:
        self._address, self._pointer = address, _P.from_address(address)
        self._is_read_only = "w" not in permissions(address, 8)
        self._original: Optional[int] = None
        self._ours: Optional[int] = None

    def point_at(self, function: Optional[int]) -> None:
        """With None, at what it held before."""
        if self._pointer.value != self._ours:
            if function is None:
                return
            self._original = self._pointer.value
        if self._is_read_only:
            protect(self._address, mmap.PROT_READ | mmap.PROT_WRITE)
        self._ours = function or self._ours
        self._pointer.value = function or self._original
        if self._is_read_only:
            protect(self._address, mmap.PROT_READ)


class Library:
    """A loaded 64-bit library, which stays loaded until `release`. "" is the program itself."""

    def __init__(self, path: str) -> None:
        flags = os.RTLD_NOLOAD | os.RTLD_LAZY
        self.path, self.handle = path, _P(_loader().dlopen(os.fsencode(path) or None, flags))
        link = ctypes.POINTER(_LinkMap)()
        if not self.handle or _loader().dlinfo(self.handle, _RTLD_DI_LINKMAP, ctypes.byref(link)):
            raise OSError(f"{path} is not loaded")
        self._link = link.contents
        self.base: int = self._link.base or 0
        self._tags: Dict[int, int] = {}
        address = self._link.dynamic if ctypes.sizeof(_P) == 8 else None
        while address:
            tag, value = struct.unpack("qQ", ctypes.string_at(address, 16))
            # glibc has made these addresses absolute, and other loaders have not.
            is_relative = tag in (_STRTAB, _SYMTAB, _JMPREL, _RELA) and value < self.base
            self._tags[tag], address = value + self.base * is_relative, tag and address + 16

    @staticmethod
    def if_loaded(path: str) -> Optional["Library"]:
        with contextlib.suppress(OSError):
            return Library(path)
        return None

    def release(self) -> None:
        _loader().dlclose(self.handle)

    def is_newest(self) -> bool:
        return not self._link.next

    def loaded_after(self) -> List[str]:
        paths, link = [], self._link
        while link.next:
            link = _LinkMap.from_address(link.next)
            paths.append(os.fsdecode(link.path or b""))
        return paths

    def _table(self, start: int, size: int, skip: int = 0) -> bytes:
        if start not in self._tags or size not in self._tags:
            return b""
        return ctypes.string_at(self._tags[start] + skip, self._tags[size] - skip)

    def names(self) -> bytes:
        """Every name that it imports or exports. This is quick to search."""
        return self._table(_STRTAB, _STRSZ)

    def imports(self) -> Iterator[Tuple[str, int]]:
        """Each name that it takes from another library, and the address of its slot."""
        nameless = self._tags.get(_RELACOUNT, 0) * _ENTRY_BYTES
        for table in (self._table(_JMPREL, _PLTRELSZ), self._table(_RELA, _RELASZ, nameless)):
            for offset, _, symbol, addend in struct.iter_unpack("QIIq", table):
                entry = ctypes.string_at(self._tags[_SYMTAB] + symbol * _ENTRY_BYTES, 8)
                name, section = struct.unpack("I2xH", entry)
                if name and not section and not addend:
                    text = ctypes.string_at(self._tags[_STRTAB] + name)
                    yield text.decode("latin-1"), self.base + offset
