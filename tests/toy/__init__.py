"""Building and loading the toy runtime and extension."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import struct
import subprocess
import sys
import sysconfig
import tempfile

import pytest
import torch

from ..support import ROOT

HERE = os.path.dirname(os.path.abspath(__file__))
# Under qemu the compiler runs on the host, and must be told whom it builds for.
_IS_EMULATED = os.path.basename(sys.executable) == "emulated"
COMPILER = shutil.which(f"{platform.machine()}-linux-gnu-g++" if _IS_EMULATED else "g++")
ON_THE_MOCK = hasattr(ctypes.CDLL(None), "take_launches")
needs_compiler = pytest.mark.skipif(
    not COMPILER or hasattr(ctypes.CDLL(None), "seen_kernels"),
    reason="needs g++, and no rig in front of the toy runtime",
)

LAUNCH_ARGUMENTS = [ctypes.c_void_p] + [ctypes.c_uint] * 7 + [ctypes.c_void_p] * 3  # The driver's.

PTX = b"""
.version 6.0
.const .align 4 .f32 factor;
.global .align 1 .b8 $str[3] = {104, 105};
.func _Z6helperv()
{
	ld.const.f32 %f1, [factor];
}
.entry _Z10add_kernelPPv(.param .u64 place)
{
	mov.u64 %rd1, $str;  // It does not use factor.
	st.global.f32 [%rd2], %f1;
}
.entry _ZN14_GLOBAL__N__ab13double_kernelEPPv(.param .u64 place)
{
	st.global.f32 [%rd2], %f1;
	ret;
}
.visible .entry _Z12scale_kernelPPv(.param .u64 place)
{
	call.uni _Z6helperv, ();
}
\0"""


def fat_binary(*entries):
    """Each entry is (kind, architecture, data), and may add flags and the unpacked size."""
    body = b""
    for kind, architecture, data, *more in entries:
        flags, size = more or (0, 0)
        sizes = (len(data), len(data) if flags else 0)
        body += struct.pack("<HHIQI8xI8xQ8xQ", kind, 257, 64, *sizes, architecture, flags, size)
        body += data
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def _compile(name, source, *flags, images=b""):
    source = os.path.join(HERE, source)
    with open(source, "rb") as file:
        key = hashlib.sha256(repr((file.read(), flags, images, COMPILER)).encode()).hexdigest()
    path = os.path.join(ROOT, "build", "toy", key[:16], name)
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as work:
            texts = {"images.h": ",".join(map(str, images)), "versions": "TOY { global: *; };"}
            for each, text in texts.items():
                with open(os.path.join(work, each), "w") as file:
                    file.write(text)
            options = ["-shared", "-fPIC", "-w", "-I.", '-DIMAGES="images.h"', "-o", name]
            plain = {k: v for k, v in os.environ.items() if not k.startswith("LD_")}
            subprocess.check_call([COMPILER, *options, source, *flags], cwd=work, env=plain)
            os.replace(os.path.join(work, name), path)
    return path


def runtime_path():
    # Its names have a version, as CUDA's do, so that torch's own runtime does not answer to them.
    return _compile("libcudart_toy.so", "toy_runtime.cpp", "-Wl,--version-script=versions", "-ldl")


def library(*flags, images=None):
    """The extension without pybind11."""
    return _extension("-DPLAIN", *flags, images=images)


def own_runtime(*flags, images=None):
    """A library that finds the toy runtime as its driver."""
    images = fat_binary((2, 53, b"\x7fELF"), (1, 35, PTX)) if images is None else images
    flags = (*flags, f'-DDRIVER="{runtime_path()}"', "-pthread", "-ldl", "-lrt")
    return _compile("own.so", "toy_own_runtime.cpp", *flags, images=images)


def module():
    headers = [sysconfig.get_path("include"), os.path.join(torch.__path__[0], "include")]
    return _extension("-std=c++17", "-pthread", "-fopenmp", *[f"-I{folder}" for folder in headers])


def _extension(*flags, images=None):
    images = fat_binary((2, 53, b"\x7fELF"), (1, 35, PTX)) if images is None else images
    runtime = [] if ON_THE_MOCK else [runtime_path()]
    return _compile("toy.so", "toy_extension.cpp", *flags, *runtime, images=images)


@functools.lru_cache(maxsize=None)
def runtime():
    return ctypes.CDLL(runtime_path())


def variable(name, kind=ctypes.c_long):
    return kind.in_dll(runtime(), "toy_" + name)


def load(path, folder, name="toy"):
    """As a module, from a copy, so that it is new to the process."""
    spec = importlib.util.spec_from_file_location(name, shutil.copy(path, f"{folder}/{name}.so"))
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def through_ctypes(path, folder):
    loaded = ctypes.CDLL(shutil.copy(path, f"{folder}/libtoy.so"))
    return lambda name: lambda place: getattr(loaded, name)(ctypes.c_long(place))


def value_after(function):
    """Most of the functions add 1 and then double, so this is 4 when all is well."""
    place = ctypes.c_float(1)
    function(ctypes.addressof(place))
    return place.value


def refuse(kernel="add_kernel"):
    """Make the kernel need too many registers for its block."""
    runtime().toy_needs(kernel.encode(), 40)
