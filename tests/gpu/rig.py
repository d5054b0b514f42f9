"""Python's side of refuse_launch.cu."""

import contextlib
import ctypes
import importlib
import os
import pathlib
from unittest import mock

import pytest
import torch
from elftools.elf.elffile import ELFFile

from fallbackguard._launch import recompile, relaunch
from fallbackguard._launch.narrowable import LISTED

from ..support import ROOT

_process = ctypes.CDLL(None)
LOADED = hasattr(_process, "refuse_kernels") and torch.cuda.is_available()
if LOADED:
    _process.refused_count.restype = ctypes.c_long
    _process.seen_kernels.restype = ctypes.c_char_p

NARROWED_SIZES = (64, 32)  # Fractional pooling's own blocks have 128 threads.
needs_rig = pytest.mark.skipif(not LOADED, reason="needs an NVIDIA GPU and tests/gpu/with-rig")


@contextlib.contextmanager
def refusing(pattern, over=0):
    """Refuse the kernels whose mangled names match, in blocks of over so many threads."""
    _process.spare_up_to(over)
    _process.refuse_kernels(pattern.encode())
    try:
        yield
    finally:
        _process.refuse_kernels(b"")


def refusing_listed(most):
    """Refuse each kernel that can be narrowed, until its block is this small."""
    names = [name for listed in LISTED.values() for name in listed.rules]
    return refusing("|".join(f"{len(name)}{name}" for name in names), over=most)


def installed_listed_kernels():
    """The listed kernels that this torch and torchvision have. The rest are other versions'."""
    found = set()
    for package, file in (("torch", "lib/libtorch_cuda.so"), ("torchvision", "_C*.so")):
        (path,) = pathlib.Path(importlib.import_module(package).__file__).parent.glob(file)
        with open(path, "rb") as library:
            names = ELFFile(library).get_section_by_name(".rodata").data()
        rules = LISTED[package].rules
        found.update(name for name in rules if f"{len(name)}{name}".encode() in names)
    return found


@contextlib.contextmanager
def as_on_a_nano():
    """Refuse each launch whose block needs more than 32K registers."""
    _process.refuse_over(32768)
    try:
        yield
    finally:
        _process.refuse_over(0)


@contextlib.contextmanager
def without_ptx():
    with mock.patch.dict(relaunch._how, clear=True):
        with mock.patch.object(
            recompile, "_source", lambda *_: "the library has no PTX for this GPU"
        ):
            yield


def refused_count():
    return _process.refused_count()


def kernels_of(run):
    with refusing("^$"):
        run()
        return sorted(set(_process.seen_kernels().decode().split()))


def careless(name):
    """A function of careless.cu, which should return 32 ones."""
    launch = getattr(ctypes.CDLL(os.path.join(ROOT, "build", "careless.so")), name)

    def fill(like):
        out = torch.zeros(32).to(like.device)
        launch(ctypes.c_void_p(out.data_ptr()), 32)
        return out

    return fill
