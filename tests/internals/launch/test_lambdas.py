"""Kernels that are templated on a device lambda, whose two names nvcc spells differently."""

import re
import shutil
import subprocess

import pytest

from fallbackguard._launch import lambdas, ptx
from fallbackguard._launch.binary import Binary

from ...support import write

# Each lambda stores a number of its own, by which its PTX is known.
SOURCE = """
template <class F> __global__ void each(F f) { f(threadIdx.x); }
#define STORE(number) each<<<1, 1>>>([=] __device__(int i) { p[i] = number; })
void two(int *p) { STORE(1001); auto on_host = [] {}; on_host(); STORE(1002); }
static void hidden(int *p) { STORE(1003); }
namespace space { void inner(int *p) { STORE(1004); hidden(p); } }
template <class T> void typed(T *p) { STORE(1005); }
template void typed(int *);
void both(int *p) { each<<<1, 1>>>([=] __host__ __device__(int i) { p[i] = 1006; }); }
void dispatched(int *p) { [&] { STORE(1007); }(); [&] { STORE(1008); }(); }
void mixed(int *p) { STORE(1009); each<<<1, 1>>>([=] __device__(long i) { p[i] = 1010; }); }
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("nvcc") or b"compress-mode" not in subprocess.check_output(["nvcc", "-h"]):
        pytest.skip("needs nvcc 12.8 or later")
    folder = tmp_path_factory.mktemp("nvcc")
    options = "-shared -Xcompiler -fPIC -arch=sm_80 --compress-mode=none --extended-lambda".split()
    subprocess.check_call(["nvcc", *options, write(folder / "a.cu", SOURCE), "-o", folder / "a.so"])
    return Binary(str(folder / "a.so"))


def stored_by(library, function):
    """The number in the PTX that each of a function's kernels gets, in the source's order."""
    names = library.names_with(lambdas.HOST_MARK)
    kernels = {ptx.demangled(name): name for name in names if name.startswith("_Z4each")}
    found = []
    for plain in sorted(each for each in kernels if re.search(rf"\b{function}\b", each)):
        source = ptx.find(library.images(), kernels[plain], 87, 80, names)
        found += re.findall(r"\b10[01]\d\b", "".join(source.module.code_of(source.name)))
    return list(map(int, found))


@pytest.mark.parametrize(
    "function, numbers",
    [
        ("two", [1001, 1002]),
        ("hidden", [1003]),
        ("inner", [1004]),
        ("typed", [1005]),
        ("both", [1006]),
        ("dispatched", [1007, 1008]),
    ],
)
def test_each_kernel_gets_its_own_ptx(library, function, numbers):
    assert stored_by(library, function) == numbers


def test_lambdas_of_different_signatures_have_no_order_and_are_not_relaunched(library):
    with pytest.raises(ptx.CannotRelaunch, match="no PTX for this kernel"):
        stored_by(library, "mixed")
