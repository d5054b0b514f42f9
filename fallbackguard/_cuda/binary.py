"""What a library's file holds: its kernels' images, its imports and its private names."""

import contextlib
import ctypes
import struct
from typing import Any, Iterator, List, NamedTuple, Optional, Set

# The names under which `<<<...>>>` and its kin reach the runtime, and which word is the kernel.
LAUNCHERS = {
    name + suffix: place
    for name, place in [
        ("cudaLaunchKernel", 0),
        ("__cudaLaunchKernel", 0),
        ("cudaLaunchCooperativeKernel", 0),
        ("cudaLaunchKernelExC", 1),
    ]
    for suffix in ("", "_ptsz")
}
_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_ENTRY = struct.Struct("<HHIQI8xI8xQ8xQ")
_LZ4, _ZSTD = 0x2000, 0x8000
_MOST_PTX_BYTES = 2**28


class Unreadable(Exception):
    pass


class Image(NamedTuple):
    """The kernels of one source file, for one architecture."""

    source: int  # Equal for the images of one source file.
    is_ptx: bool
    architecture: int
    flags: int
    packed: memoryview
    size: int  # When unpacked.

    def text(self) -> str:
        data = bytes(self.packed)
        if self.flags & (_LZ4 | _ZSTD):
            data = _unpack(data, self.size, bool(self.flags & _LZ4))
        return data.partition(b"\0")[0].decode("latin-1")


def _unpack(data: bytes, size: int, is_lz4: bool) -> bytes:
    """With the system's libraries, which every JetPack has since apt needs them."""
    name = "liblz4.so.1" if is_lz4 else "libzstd.so.1"
    try:
        library = ctypes.CDLL(name)
    except OSError:
        raise Unreadable(f"its PTX is compressed, and {name} is not installed") from None
    out = ctypes.create_string_buffer(min(size, _MOST_PTX_BYTES))
    if is_lz4:
        made = library.LZ4_decompress_safe(data, out, len(data), len(out))
    else:
        sizes = ctypes.c_size_t(len(out)), ctypes.c_size_t(len(data))
        made = library.ZSTD_decompress(out, sizes[0], data, sizes[1])
    if made != size:
        raise Unreadable("its PTX is damaged")
    return out.raw


def images(section: bytes) -> Iterator[Image]:
    start = section.find(_MAGIC)
    while 0 <= start <= len(section) - 16:
        at = start + 16
        end = min(len(section), at + struct.unpack_from("<Q", section, start + 8)[0])
        while at + _ENTRY.size <= end:
            kind, _, head, room, packed, architecture, flags, size = _ENTRY.unpack_from(section, at)
            if head < _ENTRY.size or at + head + room > end:
                break
            if kind in (1, 2):
                data = memoryview(section)[at + head : at + head + (packed or room)]
                yield Image(start, kind == 1, architecture, flags, data, size)
            at += head + room
        start = section.find(_MAGIC, at)


class Binary:
    """Each method raises `Unreadable` for a file that is missing, truncated or not ELF."""

    def __init__(self, path: str) -> None:
        self._path = path

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            from elftools.elf.elffile import ELFFile

            with open(self._path, "rb") as file:
                yield ELFFile(file)
        except Exception as error:  # pyelftools lets many kinds through from a damaged file.
            raise Unreadable(f"its file cannot be read ({type(error).__name__}: {error})") from None

    def kernel_section(self) -> Optional[Any]:
        """The address of the kernels' images, from the library's base, and their bytes."""
        with self._open() as elf:
            section = elf.get_section_by_name(".nv_fatbin")
            return section and (section["sh_addr"], section.data())

    def images(self) -> List[Image]:
        section = self.kernel_section()
        return list(images(section[1])) if section else []

    def launchers(self) -> Set[str]:
        """Those that it imports. A library with a CUDA runtime of its own inside has none."""
        with self._open() as elf:
            table = elf.get_section_by_name(".dynsym")
            found = (s for s in table.iter_symbols() if s["st_shndx"] == "SHN_UNDEF")
            return {symbol.name for symbol in found}.intersection(LAUNCHERS)

    def function_at(self, offset: int) -> Optional[str]:
        with self._open() as elf:
            table = elf.get_section_by_name(".symtab")
            for symbol in table.iter_symbols() if table else ():
                if symbol["st_value"] == offset and symbol["st_info"]["type"] == "STT_FUNC":
                    return symbol.name
        return None
