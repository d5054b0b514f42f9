"""The Nano's rule, with the register counts that this torch's and torchvision's wheels hold.

They have code for sm_50, which is the nearest to a Nano's sm_53.
"""

import contextlib
import ctypes
import functools
import json
import os
import pathlib
import re
from typing import NamedTuple

import torch
import torchvision

from fallbackguard._core.rebuilds import NANO_REGISTERS
from fallbackguard._launch import registers
from fallbackguard._launch.binary import Binary

from ..support import ROOT

_runtime = ctypes.CDLL(None)
_runtime.take_refusals.restype = ctypes.c_char_p
VERSION = ".".join(torch.__version__.split(".")[:2])


class Refusal(NamedTuple):
    kernel: str
    threads: int
    registers: int


def _read_counts():
    """The registers of each kernel with no launch bounds. nvcc fits the others to the board."""
    torchs = pathlib.Path(torch.__file__).parent.glob("lib/libtorch*.so")
    counts = {}
    for path in [*torchs, *pathlib.Path(torchvision.__file__).parent.glob("_C*.so")]:
        for name, needs in registers.needs_of(Binary(str(path)).images(), 50).items():
            if not needs.bound:
                counts[name] = needs.registers
    return counts


@functools.lru_cache(maxsize=None)
def _set_limits():
    kept = pathlib.Path(ROOT, "build", f"registers-{torch.__version__}.json")
    if not kept.exists() or kept.stat().st_mtime < pathlib.Path(registers.__file__).stat().st_mtime:
        ours = kept.with_suffix(f".{os.getpid()}")  # Another worker may be reading `kept`.
        ours.write_text(json.dumps(_read_counts()))  # Reading them takes a quarter of a minute.
        ours.replace(kept)
    for name, count in json.loads(kept.read_text()).items():
        most = registers.most_threads(count, NANO_REGISTERS)
        _runtime.set_limit(name.encode(), most, count)


@contextlib.contextmanager
def rule():
    """Refuse each launch whose block needs more registers than a Nano has for it."""
    _set_limits()
    _runtime.apply_limits(True)
    try:
        yield
    finally:
        _runtime.apply_limits(False)


def refusals():
    """The launches that were refused since the last call."""
    lines = [line.split(" ", 2) for line in _runtime.take_refusals().decode().splitlines()]
    return [Refusal(bare(name), int(threads), int(count)) for threads, count, name in lines]


def bare(kernel):
    """A kernel's name with no namespace, template or arguments."""
    return re.search(r"(\w*)([<(]|$)", kernel.replace("(anonymous namespace)", "")).group(1)
