"""A loaded library's import table, through which it calls the CUDA runtime.

The table is read in memory. Parsing torch's gigabyte of a file would take seconds on a board.
"""

import ctypes
import mmap
import os
import struct
from typing import Any, Dict, Optional

_RTLD_DI_LINKMAP = 2
_PLTRELSZ, _STRTAB, _SYMTAB, _JMPREL = 2, 5, 6, 23
_SYMBOL_BYTES = 24


def _dynamic_section(address: int, base: int) -> Dict[int, int]:
    found: Dict[int, int] = {}
    while True:
        tag, value = struct.unpack("qQ", ctypes.string_at(address, 16))
        if not tag:
            return found
        # glibc has made these addresses absolute, and other loaders have not.
        is_relative = tag in (_STRTAB, _SYMTAB, _JMPREL) and value < base
        found[tag], address = value + base * is_relative, address + 16


def _is_writable(address: int) -> bool:
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, permissions = line.split()[:2]
            start, end = (int(edge, 16) for edge in span.split("-"))
            if start <= address < end:
                return "w" in permissions
    return False


def import_slot(path: str, function: str) -> Optional[Any]:
    """The writable pointer that a loaded 64-bit library calls `function` through, if it has one."""
    try:
        library, link = ctypes.CDLL(path, mode=os.RTLD_NOLOAD), ctypes.c_void_p()
        dlinfo = ctypes.CDLL("libdl.so.2").dlinfo
    except (OSError, AttributeError):
        return None
    failed = dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link))
    if failed or ctypes.sizeof(link) != 8:
        return None
    base, _, dynamic = struct.unpack("QQQ", ctypes.string_at(link, 24))
    section, wanted = _dynamic_section(dynamic, base), function.encode()
    table = ctypes.string_at(section[_JMPREL], section[_PLTRELSZ]) if _JMPREL in section else b""
    for offset, _, symbol, _ in struct.iter_unpack("QIIq", table):
        name = ctypes.c_uint32.from_address(section[_SYMTAB] + symbol * _SYMBOL_BYTES).value
        if ctypes.string_at(section[_STRTAB] + name) == wanted:
            address = base + offset
            page = ctypes.c_void_p(address & -mmap.PAGESIZE)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            if _is_writable(address) or not ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, access):
                return ctypes.c_void_p.from_address(address)
    return None
