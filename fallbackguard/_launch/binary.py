"""What a library's file holds: its kernels' images and its private names."""

import contextlib
import ctypes
import functools
import os
import re
import struct
import sys
import types
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Iterator, List, NamedTuple, Optional, Type, cast

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

# The names under which `<<<...>>>` and its kin reach the runtime, and which word is the kernel.
LAUNCHERS = {
    name + suffix: place
    for name, place in [
        ("cudaLaunchKernel", 0),
        ("__cudaLaunchKernel", 0),
        ("cudaLaunchCooperativeKernel", 0),
        ("cudaLaunchKernelExC", 1),
    ]
    for suffix in ("", "_ptsz")  # nvcc adds the suffix for a per-thread default stream.
}

# nvcc puts one "fat binary" for each source file into the section .nv_fatbin. A fat binary is a
# header and then entries, and an entry is a header and then one image. NVIDIA documents neither.
_FAT_HEADER = struct.Struct(
    "<"
    "8x"  # _FAT_SIGNATURE
    "Q"  # The size of all the entries.
)
# The signature is a magic number, the format's version and the header's size.
_FAT_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, _FAT_HEADER.size)
_ENTRY_HEADER = struct.Struct(
    "<"
    "H2x"  # The kind of image, such as _PTX or _MACHINE_CODE.
    "I"  # The size of this header, which may have more fields than these.
    "Q"  # The size of the image with its padding.
    "I8x"  # The size of the image if it is compressed, or else 0.
    "I8x"  # The architecture, such as 53 for sm_53.
    "Q8x"  # Flags, which include _LZ4, _ZSTD and the _SUFFIXES.
    "Q"  # The size of a compressed image once it is unpacked.
)
_PTX = 1
_MACHINE_CODE = 2
_CONCATENATED = 0x100  # Several images that were compressed as one.
_LZ4 = 0x2000
_ZSTD = 0x8000
# The flags of code for one architecture alone, as in sm_90a, or for one family, as in sm_100f.
_SUFFIXES = {"a": 0x100000, "f": 0x200000}
_MOST_PTX_BYTES = 2**28  # A damaged header may state any size.
_TEGRAS = (32, 53, 62, 72, 87, 101, 110)  # From the TK1 to Thor, which CUDA 13 renumbered.


def architecture_of(target: str) -> int:
    """Return the number in a target's name, such as 90 for `sm_90a`."""
    return int(re.sub(r"\D", "", target))


def runs_on(target: str, capability: int) -> bool:
    """Whether CUDA promises that a GPU runs this target's code. A capability of 5.3 is written 53.

    Plain PTX, as in `compute_53`, runs on every later GPU. Machine code and a family's PTX run on
    the later GPUs of their major version. A Tegra shares those with no other GPU.
    """
    architecture = architecture_of(target)
    if target.startswith("compute") and target[-1] not in _SUFFIXES:
        return architecture <= capability
    if target.endswith("a") or architecture in _TEGRAS or capability in _TEGRAS:
        return architecture == capability or (architecture, capability) == (101, 110)
    return architecture // 10 == capability // 10 and architecture <= capability


class Unreadable(Exception):
    """A library's file or its PTX cannot be read. The message says why."""


class Image(NamedTuple):
    """The kernels of one source file, for one architecture."""

    source: int  # Equal for the images of one source file.
    is_ptx: bool
    architecture: int
    flags: int
    packed: memoryview
    size: int  # When unpacked.

    @property
    def suffix(self) -> str:
        """The letter after the architecture in the target's name, if there is one."""
        return next((letter for letter, flag in _SUFFIXES.items() if self.flags & flag), "")

    @property
    def target(self) -> str:
        """The target as nvcc names it: `compute_90a` for PTX, and `sm_90a` for machine code."""
        return f"{'compute' if self.is_ptx else 'sm'}_{self.architecture}{self.suffix}"

    def unpacked(self) -> bytes:
        """Return the image's bytes, decompressed if need be, or raise `Unreadable`."""
        data = bytes(self.packed)
        if self.flags & (_LZ4 | _ZSTD):
            return _unpack(data, self.size, bool(self.flags & _LZ4))
        return data

    def text(self) -> str:
        """Return the image's PTX, or raise `Unreadable`."""
        return self.unpacked().partition(b"\0")[0].decode("latin-1")


class KernelSection(NamedTuple):
    """The section of a library that holds its fat binaries."""

    offset: int  # From the base of the loaded library.
    data: bytes


def _unpack(data: bytes, size: int, is_lz4: bool) -> bytes:
    """Decompress an image with the system's library, which every JetPack has since apt needs it."""
    name = "liblz4.so.1" if is_lz4 else "libzstd.so.1"
    try:
        library = ctypes.CDLL(name)
    except OSError:
        raise Unreadable(f"its PTX is compressed, and {name} is not installed") from None
    out = ctypes.create_string_buffer(min(size, _MOST_PTX_BYTES))
    if is_lz4:
        made = library.LZ4_decompress_safe(data, out, len(data), len(out))
    else:
        capacity = ctypes.c_size_t(len(out))
        made = library.ZSTD_decompress(out, capacity, data, ctypes.c_size_t(len(data)))
    if made != size:
        raise Unreadable("its PTX is damaged")
    return out.raw


def images(section: bytes) -> Iterator[Image]:
    """Yield each image in a .nv_fatbin section. A damaged entry ends only its own fat binary.

    Raise `Unreadable` at concatenated images, since the rest would give a false picture.
    """
    start = section.find(_FAT_SIGNATURE)
    while 0 <= start <= len(section) - _FAT_HEADER.size:
        (entries_size,) = _FAT_HEADER.unpack_from(section, start)
        entry = start + _FAT_HEADER.size
        end = min(len(section), entry + entries_size)
        while entry + _ENTRY_HEADER.size <= end:
            header = _ENTRY_HEADER.unpack_from(section, entry)
            kind, header_size, padded_size, packed_size, architecture, flags, size = header
            image = entry + header_size
            if header_size < _ENTRY_HEADER.size or image + padded_size > end:
                break
            if kind == _CONCATENATED:
                raise Unreadable("it was built with nvcc's --concat, whose images we cannot read")
            if kind in (_PTX, _MACHINE_CODE):
                data = memoryview(section)[image : image + (packed_size or padded_size)]
                yield Image(start, kind == _PTX, architecture, flags, data, size)
            entry = image + padded_size
        start = section.find(_FAT_SIGNATURE, entry)


class Binary:
    """A library's file. Each method raises `Unreadable` if it is missing, truncated or not ELF."""

    def __init__(self, path: str) -> None:
        self._path = path

    @contextlib.contextmanager
    def _open(self) -> Iterator["ELFFile"]:
        """Parse the file for a `with` block, and turn any error in the block into `Unreadable`."""
        try:
            with open(self._path, "rb") as file:
                yield file_class()(file)
        except Exception as error:  # pyelftools lets many kinds through from a damaged file.
            raise Unreadable(f"its file cannot be read ({type(error).__name__}: {error})") from None

    def has_kernels(self) -> bool:
        """Whether the library has any kernels. They may be huge, and are not read."""
        with self._open() as elf:
            return elf.get_section_by_name(".nv_fatbin") is not None

    def kernel_section(self) -> Optional[KernelSection]:
        """Return the section with the kernels' images, or None for a library with no kernels."""
        with self._open() as elf:
            section = elf.get_section_by_name(".nv_fatbin")
            if section is None:
                return None
            return KernelSection(section["sh_addr"], section.data())

    def constants(self) -> bytes:
        """Return the section that holds the library's texts."""
        with self._open() as elf:
            section = elf.get_section_by_name(".rodata")
            return b"" if section is None else bytes(section.data())

    def images(self) -> List[Image]:
        """List every image in the file."""
        section = self.kernel_section()
        return [] if section is None else list(images(section.data))

    def names_with(self, part: str) -> List[str]:
        """List the names in the library, private ones too, that have this text in them."""
        with self._open() as elf:
            section = elf.get_section_by_name(".strtab")
            names = b"" if section is None else section.data()
            return [name for name in names.decode("latin-1").split("\0") if part in name]

    def code_at(self, offset: int, size: int) -> bytes:
        """Return the bytes that the loader puts at this offset from the library's base."""
        with self._open() as elf:
            for place in elf.address_offsets(offset, size):
                elf.stream.seek(place)
                return bytes(elf.stream.read(size))
            return b""

    def function_at(self, offset: int) -> Optional[str]:
        """Return the name of the function that starts at this offset from the library's base.

        torch has too many symbols to parse each, so the table is searched for the offset's bytes.
        """
        with self._open() as elf:
            # .symtab lists private functions too. A stripped library has no such section.
            table = cast("Optional[SymbolTableSection]", elf.get_section_by_name(".symtab"))
            if table is None:
                return None
            data, wanted = table.data(), struct.pack("<Q", offset)
            place = data.find(wanted)
            while place >= 0:
                symbol = table.get_symbol(place // table["sh_entsize"])
                if symbol["st_value"] == offset and symbol["st_info"]["type"] == "STT_FUNC":
                    return symbol.name
                place = data.find(wanted, place + 1)
        return None


_COME_WITH_PDB = ("pdb", "bdb", "cmd", "code", "codeop")


def _is_hidden(name: str) -> bool:
    """Whether another file of this name comes before the standard module on the path."""
    found = PathFinder.find_spec(name)
    if found is None or found.origin is None:
        return False
    standard = os.path.dirname(os.path.realpath(types.__file__))  # Old virtualenvs link this file.
    return os.path.dirname(os.path.realpath(found.origin)) != standard


@functools.lru_cache(maxsize=None)
def file_class() -> Type["ELFFile"]:
    """Import and return pyelftools' `ELFFile`.

    pyelftools imports `pdb`, which we never use, and that imports `cmd` and `code`. A program's own
    `code.py` would be run in that module's place. Such a program gets an empty `pdb` meanwhile.
    """
    empty = types.ModuleType("pdb")
    try:
        if any(map(_is_hidden, _COME_WITH_PDB)):
            sys.modules.setdefault("pdb", empty)
        from elftools.elf.elffile import ELFFile
    finally:
        if sys.modules.get("pdb") is empty:
            del sys.modules["pdb"]
    return ELFFile
