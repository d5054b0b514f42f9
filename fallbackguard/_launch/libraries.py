"""Loaded libraries, and the import tables through which they call the CUDA runtime.

A table is read in memory. The file may have been replaced since it was loaded, and an address taken
from the file would then be a wrong place to write to.

The structures here are 64-bit ELF's, under their names in <elf.h>, <link.h> and <dlfcn.h>.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import struct
import sys
from typing import Dict, Iterator, List, Optional, Tuple

_P = ctypes.c_void_p
PATH_MAX = 4096
_RTLD_DI_LINKMAP = 2  # The request that makes `dlinfo` give a library's `LinkMap`.

# A library's dynamic section tells the loader where the library's tables are. It is an array of
# Elf64_Dyn, each a tag and a value. We read the following tags:
_DT_NULL = 0  # The end of the array.
_DT_STRTAB = 5  # The address of the string table, which holds the symbols' names.
_DT_STRSZ = 10  # The string table's size.
_DT_SYMTAB = 6  # The address of the symbol table.
_DT_JMPREL = 23  # The address of the relocations for calls through the procedure linkage table.
_DT_PLTRELSZ = 2  # The size of those relocations.
_DT_RELA = 7  # The address of the other relocations. With -fno-plt, calls are among them.
_DT_RELASZ = 8  # The size of those relocations.
_DT_RELACOUNT = 0x6FFFFFF9  # How many at the start of DT_RELA name no symbol.
_ADDRESS_TAGS = (_DT_STRTAB, _DT_SYMTAB, _DT_JMPREL, _DT_RELA)
_DYNAMIC_ENTRY = struct.Struct(
    "q"  # d_tag
    "Q"  # d_val or d_ptr
)

# Elf64_Rela tells the loader to write a symbol's address into one slot.
_RELOCATION = struct.Struct(
    "Q"  # r_offset: the slot's distance from the library's base.
    "4x"  # The low half of r_info: the kind of relocation.
    "I"  # The high half of r_info: an index into the symbol table.
    "q"  # r_addend: a number to add to the symbol's address.
)

# Elf64_Sym describes one name that a library imports or exports.
_SYMBOL = struct.Struct(
    "I"  # st_name: an offset into the string table, or 0 for no name.
    "2x"  # st_info and st_other
    "H"  # st_shndx: the section that defines the symbol.
    "16x"  # st_value and st_size
)
_SHN_UNDEF = 0  # The section of a symbol that another library defines.

# Elf64_Ehdr's e_phoff and e_phnum: the place and the length of the table of segments.
_PROGRAM_TABLE = struct.Struct("32xQ16xH")
_SEGMENT = struct.Struct("II8xQ16xQ8x")  # Elf64_Phdr's p_type, p_flags, p_vaddr and p_memsz.
_PT_LOAD, _PF_W = 1, 2  # A segment that is in memory, and one that is writable.


class LinkMap(ctypes.Structure):
    """The start of `struct link_map`: a node in the loader's list of libraries, oldest first."""

    _fields_ = [
        ("base", _P),  # What the loader added to each address in the file.
        ("path", _P),
        ("dynamic", _P),  # The dynamic section.
        ("next", _P),
        ("previous", _P),
    ]


class _AddressInfo(ctypes.Structure):
    """`Dl_info`: the library that holds an address, and the nearest exported symbol below it."""

    _fields_ = [("path", ctypes.c_char_p), ("base", _P), ("name", ctypes.c_char_p), ("start", _P)]


@functools.lru_cache(maxsize=None)
def _loader() -> ctypes.PyDLL:
    """Open the library that has the dynamic loader's functions.

    Calls through the result keep the GIL, so no other Python thread is loading a module meanwhile.
    """
    loader = ctypes.PyDLL("libdl.so.2")
    loader.dlopen.restype = _P
    loader.dlsym.restype = _P
    return loader


@functools.lru_cache(maxsize=None)
def libc() -> ctypes.PyDLL:
    library = ctypes.PyDLL(None, use_errno=True)
    library.memmem.restype = _P
    return library


def address_of(name: str, library: Optional["Library"] = None) -> Optional[int]:
    """Look a name up in a library and what it links to, or else among the process's globals."""
    handle = None if library is None else library.handle
    address: Optional[int] = _loader().dlsym(handle, name.encode())
    return address


def symbol_at(address: int) -> Tuple[str, Optional[bytes]]:
    """Return the file that holds an address or "", and the exported name that starts there."""
    info = _AddressInfo()
    _loader().dladdr(_P(address), ctypes.byref(info))
    name = info.name if info.start == address else None
    return os.fsdecode(info.path or b""), name


def permissions(start: int, size: int) -> str:
    """Return a memory range's permissions, such as "r-xp", or "" if no one mapping holds it."""
    with open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            span, allowed = line.split()[:2]
            first, end = (int(edge, 16) for edge in span.split("-"))
            if first <= start and start + size <= end:
                return allowed
    return ""


def protect(address: int, access: int) -> None:
    """Give the page that holds an address these `mmap.PROT_*` permissions, or raise OSError."""
    page = address & -mmap.PAGESIZE
    if libc().mprotect(_P(page), ctypes.c_size_t(mmap.PAGESIZE), access):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Slot:
    """The pointer that a library calls one imported function through."""

    def __init__(self, address: int) -> None:
        self._address = address
        self._pointer = _P.from_address(address)
        self._is_read_only = "w" not in permissions(address, ctypes.sizeof(_P))
        self._original: Optional[int] = None
        self._ours: Optional[int] = None

    def require_writable(self) -> None:
        """Raise OSError now if the slot's page is locked."""
        if self._is_read_only:
            protect(self._address, mmap.PROT_READ | mmap.PROT_WRITE)
            protect(self._address, mmap.PROT_READ)

    def point_at(self, function: Optional[int]) -> None:
        """Send the library's calls to `function` or, with None, back to where they went before."""
        if self._pointer.value != self._ours:
            if function is None:
                return
            self._original = self._pointer.value
        if self._is_read_only:
            protect(self._address, mmap.PROT_READ | mmap.PROT_WRITE)
        if function is None:
            self._pointer.value = self._original
        else:
            self._ours = function
            self._pointer.value = function
        if self._is_read_only:
            protect(self._address, mmap.PROT_READ)


def _read_dynamic_section(address: int, base: int) -> Dict[int, int]:
    """Read the value of each tag in a dynamic section, and make the tables' addresses absolute."""
    tags: Dict[int, int] = {}
    while True:
        tag, value = _DYNAMIC_ENTRY.unpack(ctypes.string_at(address, _DYNAMIC_ENTRY.size))
        if tag == _DT_NULL:
            return tags
        # glibc has made the addresses absolute already, and other loaders have not.
        if tag in _ADDRESS_TAGS and value < base:
            value += base
        tags[tag] = value
        address += _DYNAMIC_ENTRY.size


class Library:
    """A loaded 64-bit library, which stays loaded until `release`. "" is the program itself."""

    def __init__(self, path: str, may_load: bool = False) -> None:
        if sys.platform != "linux":
            raise OSError("the launch hook needs Linux")
        self.path = path
        flags = os.RTLD_LAZY if may_load else os.RTLD_NOLOAD | os.RTLD_LAZY
        self.handle = _P(_loader().dlopen(os.fsencode(path) or None, flags))
        link = ctypes.POINTER(LinkMap)()
        if not self.handle or _loader().dlinfo(self.handle, _RTLD_DI_LINKMAP, ctypes.byref(link)):
            raise OSError(f"{path} is not loaded")
        self.link = link.contents
        self.base: int = self.link.base or 0

    @staticmethod
    def if_loaded(path: str, may_load: bool = False) -> Optional["Library"]:
        """Return the library at `path`, or None if it is not loaded. `may_load` allows a load."""
        with contextlib.suppress(OSError):
            return Library(path, may_load)
        return None

    def release(self) -> None:
        """Let the library be unloaded. From then on, only its own running code may ask about it."""
        _loader().dlclose(self.handle)

    def _tags(self) -> Dict[int, int]:
        if ctypes.sizeof(_P) != 8 or self.link.dynamic is None:
            return {}
        return _read_dynamic_section(self.link.dynamic, self.base)

    def has_in_names(self, *texts: bytes) -> List[bool]:
        """Whether each text is among the names that the library imports or exports.

        A NUL lies on each side of a name. The table can be huge, so it is searched where it is.
        """
        tags = self._tags()
        table, size = _P(tags.get(_DT_STRTAB)), ctypes.c_size_t(tags.get(_DT_STRSZ, 0))
        return [
            bool(libc().memmem(table, size, text, ctypes.c_size_t(len(text)))) for text in texts
        ]

    def places_of(self, value: int) -> Iterator[int]:
        """Yield the address of each word in the library's variables that holds this value."""
        table, count = _PROGRAM_TABLE.unpack(ctypes.string_at(self.base, _PROGRAM_TABLE.size))
        segments = ctypes.string_at(self.base + table, count * _SEGMENT.size)
        word = bytes(_P(value))
        for kind, flags, offset, size in _SEGMENT.iter_unpack(segments):
            place, end = self.base + offset, self.base + offset + size
            while kind == _PT_LOAD and flags & _PF_W and place:
                left = ctypes.c_size_t(end - place)
                place = libc().memmem(_P(place), left, word, ctypes.c_size_t(len(word)))
                if place:
                    if place % len(word) == 0:
                        yield place
                    place += 1

    def imports(self) -> Iterator[Tuple[str, int]]:
        """Yield each name that the library imports, and the address of the name's slot."""
        tags = self._tags()
        nameless_bytes = tags.get(_DT_RELACOUNT, 0) * _RELOCATION.size
        calls = _table(tags, _DT_JMPREL, _DT_PLTRELSZ)
        others = _table(tags, _DT_RELA, _DT_RELASZ, skip=nameless_bytes)
        for relocations in (calls, others):
            for slot_offset, index, addend in _RELOCATION.iter_unpack(relocations):
                symbol = tags[_DT_SYMTAB] + index * _SYMBOL.size
                name_offset, section = _SYMBOL.unpack(ctypes.string_at(symbol, _SYMBOL.size))
                if name_offset and section == _SHN_UNDEF and not addend:
                    name = ctypes.string_at(tags[_DT_STRTAB] + name_offset)
                    yield name.decode("latin-1"), self.base + slot_offset


def _table(tags: Dict[int, int], address_tag: int, size_tag: int, skip: int = 0) -> bytes:
    """Copy one table without its first `skip` bytes, or return b"" if there is no such table."""
    if address_tag not in tags or size_tag not in tags:
        return b""
    return ctypes.string_at(tags[address_tag] + skip, tags[size_tag] - skip)
