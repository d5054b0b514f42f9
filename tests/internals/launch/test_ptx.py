"""Reading kernels out of libraries, on what nvcc really makes and on damaged files."""

import contextlib
import ctypes
import glob
import os
import re
import shutil
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fallbackguard._launch import ptx
from fallbackguard._launch.binary import Binary, Unreadable, images

from ... import toy
from ...support import write

SOURCE = """
#include <cassert>
#include <cstdio>
__constant__ float factor;
__device__ int counter[4] = {1};
__managed__ int managed;
__device__ __noinline__ float scaled(float x) { return x * factor; }
__global__ void talks(float *p) { assert(p[1]); printf("hi"); p[0] = sin((double)p[2]); }
static __global__ void reads(float *p) { p[0] = scaled(p[1]); }
__global__ void manages() { managed++; }
__global__ void points(float (*f)(float), float *p) { p[0] = f(p[1]); }
namespace { template <class T> __global__ void counts(T *p) { p[0] = counter[p[1]]++; } }
namespace space { __global__ void tiles(int *p) { extern __shared__ int s[]; p[0] = s[1]; } }
void use() { reads<<<1, 1>>>(0); counts<<<1, 1>>>((int *)0); }
"""


@pytest.fixture(scope="module", params=["none", "speed", "size"])
def built(request, tmp_path_factory):
    """With its PTX as it is, in LZ4 and in Zstandard."""
    if not shutil.which("nvcc") or b"compress-mode" not in subprocess.check_output(["nvcc", "-h"]):
        pytest.skip("needs nvcc 12.8 or later")
    try:
        ctypes.CDLL({"none": None, "speed": "liblz4.so.1", "size": "libzstd.so.1"}[request.param])
    except OSError as error:
        pytest.skip(str(error))
    folder = tmp_path_factory.mktemp("nvcc")
    options = ["-shared", "-Xcompiler", "-fPIC", "-arch=sm_80", f"--compress-mode={request.param}"]
    subprocess.check_call(["nvcc", *options, write(folder / "a.cu", SOURCE), "-o", folder / "a.so"])
    return str(folder / "a.so")


@pytest.mark.parametrize(
    "kernel, reason",
    [
        ("_Z5talksPf", None),
        ("_ZN5space5tilesEPi", None),
        ("_ZL5readsPf", "variable factor"),
        ("_Z7managesv", "variable managed"),
        ("_Z6pointsPFffEPf", "through a pointer"),
        ("_ZN12_GLOBAL__N_16countsIiEEvPT_", "variable counter"),
        ("_Z6absentv", "no PTX for this kernel"),
    ],
)
def test_only_a_kernel_that_shares_nothing_is_fit(built, kernel, reason):
    found = Binary(built).images()
    if reason is None:
        assert f".entry {kernel}(" in ptx.find(found, kernel, 87, 80).module.text
    with pytest.raises(ptx.CannotRelaunch, match=reason or "no PTX for this GPU"):
        ptx.find(found, kernel, 87 if reason else 53, 80)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("option, is_alone", [("-O2", True), ("-lineinfo", True), ("-G", False)])
def test_a_kernel_is_compiled_without_its_neighbours(tmp_path, option, is_alone):
    (tmp_path / "a").mkdir()
    file = write(tmp_path / "a" / "a.cu", SOURCE).replace("/a/a.cu", "/a//a.cu")
    subprocess.check_call(["nvcc", "-ptx", "-arch=sm_80", option, file, "-o", tmp_path / "a.ptx"])
    module = ptx.Module((tmp_path / "a.ptx").read_text())
    assert len(module.kernels) == 6
    for kernel in module.kernels.values():
        text = module.text_for(kernel)
        assert f".entry {kernel}(" in text and (text.count(".entry ") == 1) == is_alone
        part = write(tmp_path / "part.ptx", text)
        subprocess.check_call(["ptxas", "-arch=sm_80", part, "-o", tmp_path / "part.cubin"])


DRAWS = """
#include <curand_kernel.h>
template <class State> __global__ void draws(float *p) {
  State state;
  curand_init(1, p[1], p[2], &state);
  p[0] = curand_normal(&state) + curand_poisson(&state, p[3]);
}
template __global__ void draws<curandStateXORWOW_t>(float *);
template __global__ void draws<curandStateMRG32k3a_t>(float *);
"""


def test_curand_s_tables_are_read_only(tmp_path):
    headers = glob.glob(f"{torch.__path__[0]}/../nvidia/cu13/include/curand_kernel.h")
    if not shutil.which("nvcc") or not headers:
        pytest.skip("needs nvcc, and the headers that come with torch")
    options = ["-ptx", "-Xcompiler", f"-idirafter{os.path.dirname(headers[0])}"]
    source = write(tmp_path / "a.cu", DRAWS)
    subprocess.check_call(["nvcc", *options, source, "-o", tmp_path / "a.ptx"])
    text = (tmp_path / "a.ptx").read_bytes()
    assert b"precalc_xorwow_matrix" in text and b"mrg32k3aM1" in text
    found = list(images(toy.fat_binary((1, 75, text))))
    kernels = ptx.Module(text.decode()).kernels.values()
    assert [ptx.find(found, kernel, 75, 75).name for kernel in kernels] == list(kernels) != []


def test_a_kernel_that_is_named_outside_its_own_code_keeps_the_file_whole():
    text = toy.PTX.decode() + "\n.global .u64 table = _Z12scale_kernelPPv;"
    module = ptx.Module(text)
    assert module.text_for("_Z10add_kernelPPv").count(".entry ") == 3
    assert module.text_for("_Z12scale_kernelPPv").count(".entry ") == 1


def test_two_kernels_of_one_name_are_told_apart_or_left_alone():
    def find(*texts):
        section = b"".join(toy.fat_binary((1, 35, text)) for text in texts)
        return ptx.find(images(section), "_ZL10add_kernelPPv", 53, 53)

    assert find(toy.PTX, toy.PTX).name == "_Z10add_kernelPPv"
    with pytest.raises(ptx.CannotRelaunch, match="several kernels"):
        find(toy.PTX, toy.PTX.replace(b"mov.u64", b"mov.u32"))


@toy.needs_compiler
@given(st.data())
def test_a_damaged_file_is_unreadable_and_nothing_worse(tmp_path_factory, data):
    with open(toy.library(), "rb") as file:
        damaged = bytearray(file.read())
    start = damaged.find(toy.fat_binary()[:8])
    places = st.integers(0, 63) | st.integers(start, start + 160) | st.integers(-2000, -1)
    for place in data.draw(st.lists(places, max_size=6)):
        damaged[place] = data.draw(st.sampled_from([0, 1, 0x20, 0x80, 255]))
    path = tmp_path_factory.getbasetemp() / "damaged.so"
    path.write_bytes(damaged[: data.draw(st.none() | st.integers(0, len(damaged)))])
    try:
        found = Binary(str(path)).images()
        assert "add_kernel" in ptx.find(found, "_Z10add_kernelPPv", 53, 53).name
    except (Unreadable, ptx.CannotRelaunch) as reason:
        assert str(reason)


@pytest.mark.parametrize(
    "old, new, text, is_fit",
    [
        (37, 53, toy.PTX, True),
        (37, 53, toy.PTX.replace(b"st.", b"ld."), False),
        (75, 90, toy.PTX, False),
    ],
)
def test_ptx_that_may_lack_the_refused_code_is_not_used(old, new, text, is_fit):
    found = list(images(toy.fat_binary((1, old, text), (2, new, b"cubin"))))
    with contextlib.ExitStack() if is_fit else pytest.raises(ptx.CannotRelaunch, match="may lack"):
        assert ptx.find(found, "_Z10add_kernelPPv", new, new).name


def test_a_xavier_may_relaunch_the_older_ptx_that_it_was_running():
    found = list(images(toy.fat_binary((1, 61, toy.PTX), (2, 70, b"cubin"))))
    assert ptx.find(found, "_Z10add_kernelPPv", 72, 61).name
    with pytest.raises(ptx.CannotRelaunch, match="may lack"):
        ptx.find(found, "_Z10add_kernelPPv", 75, 70)


def image_for(target, text):
    """An entry of a fat binary, for a target such as `compute_90a`."""
    flags = {"a": 0x100000, "f": 0x200000}.get(target[-1], 0)
    return 1 if "compute" in target else 2, int(re.sub(r"\D", "", target)), text, flags, 0


def ptx_chosen(targets, capability, compiled_for):
    """The target whose PTX is chosen, when the kernel's code differs for each, or why none is."""
    entries = [image_for(t, toy.PTX.replace(b"%rd2", f"<{t}>".encode())) for t in targets.split()]
    found = images(toy.fat_binary(*entries))
    try:
        source = ptx.find(found, "_Z10add_kernelPPv", capability, compiled_for)
    except ptx.CannotRelaunch as reason:
        return str(reason)
    return re.search("<(.*)>", source.module.text).group(1)


@pytest.mark.parametrize(
    "targets, capability, compiled_for, chosen",
    [
        ("sm_90a compute_90a compute_90", 90, 90, "compute_90a"),
        ("sm_90a compute_90 compute_90a", 90, 90, "compute_90a"),
        ("sm_90 compute_90 compute_90a", 90, 90, "compute_90"),
        ("sm_90a compute_90 compute_90a", 100, 90, "compute_90"),
        ("compute_90a", 90, 90, "compute_90a"),
        ("sm_100f compute_100f compute_100", 103, 100, "compute_100f"),
        ("sm_100f compute_100 compute_100f", 120, 100, "compute_100"),
        ("sm_100f compute_100 compute_100f", 110, 100, "compute_100"),
        ("sm_100a compute_100 compute_100a", 103, 100, "compute_100"),
        ("sm_100f sm_103a compute_100f compute_103a", 103, 103, "compute_103a"),
        ("sm_80 compute_80 compute_86", 89, 80, "compute_80"),
        ("sm_80 compute_75 compute_80", 87, 80, "compute_80"),
    ],
)
def test_the_ptx_of_the_refused_code_s_target_is_chosen(targets, capability, compiled_for, chosen):
    assert ptx_chosen(targets, capability, compiled_for) == chosen


@pytest.mark.parametrize(
    "targets, capability, compiled_for, reason",
    [
        ("sm_90a compute_90", 90, 90, "built for sm_90a, and has no PTX"),
        ("sm_90 compute_90a", 90, 90, "built for sm_90, and has no PTX"),
        ("sm_90 sm_90a compute_90", 90, 90, "built for sm_90a, and has no PTX"),
        ("sm_100f compute_100", 103, 100, "built for sm_100f, and has no PTX"),
        ("sm_100a compute_100f", 100, 100, "built for sm_100a, and has no PTX"),
        ("sm_101a compute_101", 110, 101, "built for sm_101a, and has no PTX"),
        ("sm_103f compute_100f", 103, 103, "may lack what sm_103 runs"),
        ("sm_90 sm_90a compute_90 compute_90a", 90, 90, "for compute_90 and compute_90a"),
        ("compute_90 compute_90a", 90, 90, "for compute_90 and compute_90a"),
        ("sm_100 compute_90a", 100, 100, "no PTX for this GPU"),
        ("sm_80 compute_86", 86, 80, "no PTX for this GPU"),
        ("sm_80 compute_75", 87, 80, "may lack what sm_80 runs"),
    ],
)
def test_the_ptx_of_another_target_is_declined(targets, capability, compiled_for, reason):
    assert reason in ptx_chosen(targets, capability, compiled_for)


def test_a_kernel_that_is_alike_for_both_targets_needs_no_choice():
    entries = [image_for(target, toy.PTX) for target in ("compute_90", "compute_90a")]
    found = images(toy.fat_binary(*entries))
    assert ptx.find(found, "_Z10add_kernelPPv", 90, 90).name == "_Z10add_kernelPPv"


def nvcc_images(folder, source, *options):
    """The images that nvcc makes. The test is skipped if this nvcc lacks one of the options."""
    words = re.findall(r"compute_\w+|--[\w-]+", " ".join(options))
    known = subprocess.check_output(["nvcc", "-h"]).decode() if shutil.which("nvcc") else ""
    if not all(word in known for word in words):
        pytest.skip(f"needs an nvcc with {words}")
    file, out = write(folder / "a.cu", source), folder / "a.fatbin"
    subprocess.check_call(["nvcc", "-fatbin", *options, file, "-o", out])
    return list(images(out.read_bytes()))


@pytest.mark.parametrize("target", ["90", "90a", "100f"])
def test_a_target_s_suffix_is_read_from_what_nvcc_makes(tmp_path, target):
    option = f"-gencode=arch=compute_{target},code=[sm_{target},compute_{target}]"
    found = nvcc_images(tmp_path, "__global__ void empty() {}", option)
    assert {image.target for image in found} == {f"sm_{target}", f"compute_{target}"}


def test_concatenated_images_are_declined():
    with pytest.raises(Unreadable, match="--concat"):
        list(images(toy.fat_binary((1, 90, toy.PTX), (0x100, 0, b"two cubins"))))


def test_what_nvcc_concatenates_is_declined(tmp_path):
    options = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in ("80", "90a")]
    with pytest.raises(Unreadable, match="--concat"):
        nvcc_images(tmp_path, "__global__ void empty() {}", "--concat", *options)


CLUSTERS = """
#include <cooperative_groups.h>
using namespace cooperative_groups;
__device__ __noinline__ int rank() { return this_cluster().block_rank(); }
extern "C" {
__global__ void counts(int *p) { *p = this_cluster().num_blocks(); }
__global__ void calls(int *p) { *p = rank(); }
__global__ void waits(int *p) { this_cluster().sync(); }
__global__ void maps(int *p) { __shared__ int s; *p = *this_cluster().map_shared_rank(&s, 1); }
__global__ void __cluster_dims__(2) fixed(int *p) { *p = rank(); }
__global__ void cluster_points(int *p) { this_thread_block().sync(); *p = 1; }
}
"""


def test_a_kernel_whose_cluster_size_is_set_at_run_time_is_declined(tmp_path):
    found = nvcc_images(tmp_path, CLUSTERS, "-arch=compute_90")
    for kernel in ("counts", "calls", "waits", "maps"):
        with pytest.raises(ptx.CannotRelaunch, match="uses clusters"):
            ptx.find(found, kernel, 90, 90)
    for kernel in ("fixed", "cluster_points"):
        assert ptx.find(found, kernel, 90, 90).name == kernel
