"""Noticing that a program with no framework has loaded a library with CUDA kernels.

Every Python under `run` has this, so it imports next to nothing.
"""

import contextlib
import functools
import struct
import sys
from importlib.machinery import ExtensionFileLoader
from typing import Any, Callable, List, Tuple

# The end of one of these imports starts the guard instead. They load hundreds of libraries.
FRAMEWORKS = ("torch", "cupy", "mxnet", "numba.cuda", "triton")
_SECTION_TABLE = struct.Struct("40xQ10xH2xH")  # In Elf64_Ehdr: e_shoff, e_shentsize, e_shstrndx.
_SECTION_PLACE = struct.Struct("24xQQ")  # In Elf64_Shdr: sh_offset and sh_size.
_MOST_NAME_BYTES = 2**20


def _has_kernels(path: str) -> bool:
    """Whether the names of the file's sections include that of nvcc's."""
    with contextlib.suppress(OSError, ValueError, OverflowError, struct.error):
        with open(path, "rb") as file:
            table, size, index = _SECTION_TABLE.unpack(file.read(_SECTION_TABLE.size))
            file.seek(table + size * index)
            start, length = _SECTION_PLACE.unpack(file.read(_SECTION_PLACE.size))
            file.seek(start)
            return b".nv_fatbin\0" in file.read(min(length, _MOST_NAME_BYTES))
    return False


def _mapped_libraries() -> List[str]:
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        return [line.split(None, 5)[-1].rstrip("\n") for line in maps if " r-xp " in line]
    return []


def watch(found: Callable[[], None]) -> Callable[[], None]:
    """Call `found` after an import or ctypes has loaded such a library. The result stops that."""
    import wrapt

    patched: List[Tuple[type, str, Any]] = []
    seen = set(_mapped_libraries())
    is_watching = True

    def look() -> None:
        new = [path for path in _mapped_libraries() if path not in seen]
        seen.update(new)
        if any(map(_has_kernels, new)):
            found()

    def look_after(owner: type, name: str) -> None:
        native = getattr(owner, name)

        @functools.wraps(native)
        def load(*args: Any, **kwargs: Any) -> None:
            native(*args, **kwargs)
            if is_watching and not any(map(sys.modules.get, FRAMEWORKS)):
                look()

        if is_watching:
            patched.append((owner, name, load))
            setattr(owner, name, load)

    def stop() -> None:
        nonlocal is_watching
        is_watching = False
        for owner, name, ours in patched:
            if getattr(owner, name) is ours:
                setattr(owner, name, ours.__wrapped__)

    look_after(ExtensionFileLoader, "exec_module")
    wrapt.register_post_import_hook(lambda ctypes: look_after(ctypes.CDLL, "__init__"), "ctypes")
    return stop
