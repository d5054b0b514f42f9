"""How many registers each kernel of a library uses, read from its machine code with no GPU."""

import io
import struct
from typing import Dict, Iterable, Iterator, NamedTuple, Tuple

from .binary import Image, Unreadable, file_class

# An image of machine code is an ELF file. Its sections ".nv.info" and ".nv.info.<kernel>" are lists
# of attributes, which NVIDIA does not document.
_ATTRIBUTE = struct.Struct(
    "<"
    "B"  # The attribute's form. Only the form _SIZED has a value after this header.
    "B"  # Which attribute it is.
    "H"  # The size of that value.
)
_SIZED = 4
_REGISTER_COUNT = 0x2F  # Two numbers: a symbol's place in the table, and its registers.
_LAUNCH_BOUNDS = (0x05, 0x10)  # Three numbers: the largest block, or the only one.
_CODE_PREFIX = ".text."
_IS_KERNEL = 0x10  # A bit of a symbol's `st_other`. Functions that kernels call lack it.
_SYMBOL_BYTES, _OTHER_AT = 24, 5  # The size of a symbol, and the place of its `st_other`.


class Needs(NamedTuple):
    """What one kernel's machine code asks of a GPU."""

    registers: int  # For each thread.
    bound: int  # The most threads that its launch bounds allow, or 0 if it has none.


def most_threads(registers: int, limit: int) -> int:
    """Return the largest block that fits in `limit` registers.

    A GPU hands out a thread's registers in eights, and warps of 32 threads in fours.
    """
    rounded_up = max(1, -(-registers // 8)) * 8
    return min(1024, limit // rounded_up // 128 * 128)


def _attributes(section: bytes) -> Iterator[Tuple[int, bytes]]:
    start = 0
    while start + _ATTRIBUTE.size <= len(section):
        form, which, size = _ATTRIBUTE.unpack_from(section, start)
        start += _ATTRIBUTE.size
        if form == _SIZED:
            yield which, section[start : start + size]
            start += size


def _kernels_in(code: bytes) -> Iterator[Tuple[str, Needs]]:
    sections = {each.name: each for each in file_class()(io.BytesIO(code)).iter_sections()}

    def data(name: str) -> bytes:
        return sections[name].data() if name in sections else b""

    symbols = data(".symtab")
    counts = dict(
        struct.unpack("<II", value)
        for which, value in _attributes(data(".nv.info"))
        if which == _REGISTER_COUNT
    )
    for title, section in sections.items():
        # The code's header names its symbol. Up to CUDA 10.0, only its top byte has the count.
        in_header, symbol = divmod(section["sh_info"], 1 << 24)
        if (
            title.startswith(_CODE_PREFIX)
            and symbols[symbol * _SYMBOL_BYTES + _OTHER_AT] & _IS_KERNEL
        ):
            name, bound = title[len(_CODE_PREFIX) :], 0
            for which, value in _attributes(data(f".nv.info.{name}")):
                if which in _LAUNCH_BOUNDS:
                    x, y, z = struct.unpack("<III", value)
                    bound = x * y * z
            yield name, Needs(counts.get(symbol, in_header), bound)


def needs_of(images: Iterable[Image], architecture: int) -> Dict[str, Needs]:
    """Return the needs of an architecture's kernels, by mangled name, or raise `Unreadable`."""
    found: Dict[str, Needs] = {}
    for image in images:
        if not image.is_ptx and image.architecture == architecture:
            code = image.unpacked()
            try:
                for name, needs in _kernels_in(code):
                    found[name] = max(needs, found.get(name, needs))
            except Exception as error:  # pyelftools lets many kinds through from a damaged file.
                raise Unreadable(f"its machine code is damaged ({error})") from None
    return found
