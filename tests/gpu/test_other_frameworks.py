"""CuPy, Numba, Triton and plain nvcc builds, with kernels that are really too large."""

import ctypes
import os
import shutil

import numpy
import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled, guard

from ..support import ROOT, needs, python, write
from . import greedy

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    needs("cupy", "numba", "triton"),
]


def result_of(launch, variant):
    import cupy

    out = cupy.asarray(launch("small", 9))
    out[...] = 0
    launch(variant, 9)
    cupy.cuda.Device().synchronize()
    return out.get()


@pytest.mark.parametrize("name", greedy.MAKERS)
def test_the_bits_are_those_of_a_build_that_fits_and_the_options_hold(name, tmp_path):
    launch, path = greedy.MAKERS[name](), tmp_path / "board.json"
    wanted = result_of(launch, "fits")
    assert wanted.all()
    with pytest.raises(FallbackError, match=r"force=\['mix'\]"), enabled(strict=True):
        launch("refused", 9)
    with pytest.raises(Exception, match="(?i)out.of.resource|too many"), enabled(exclude=["mix"]):
        launch("refused", 9)
    for strict in (False, True):
        with enabled(decisions=path, strict=strict):
            assert numpy.array_equal(result_of(launch, "refused"), wanted)
    (record,) = fallbackguard.report()
    assert (record.op, record.route, record.calls) == ("mix", "relaunch", 2)
    assert "torch" not in record.cure.lower()


UNEDITED = """
import sys, runpy
greedy = runpy.run_path(sys.argv[1])
launch = greedy["MAKERS"][sys.argv[2]]()
y = launch("refused", 9)
print(bool((y.get() if hasattr(y, "get") else y.copy_to_host()).all()), "torch" in sys.modules)
"""


@pytest.mark.parametrize("name", ["nvcc", "cupy", "numba"])
def test_run_rescues_a_program_that_never_imports_torch(name, tmp_path):
    done = python(
        "-m", "fallbackguard", "run", write(tmp_path / "a.py", UNEDITED), greedy.__file__, name
    )
    assert done.stdout == "True False\n" and "relaunch" in done.stderr, done.stderr


def test_the_cupy_example():
    done = python(os.path.join(ROOT, "examples", "cupy_kernel.py"))
    assert done.returncode == 0 and "relaunch" in done.stdout, done.stderr


def mix_with(kernel, threads=1024, **options):
    import cupy

    x = cupy.ones(threads, "float32")
    kernel((1,), (threads,), (x, x, numpy.int32(3)), **options)
    return float(x[0])


def test_a_module_s_template_with_headers_and_large_shared_memory():
    import cupy

    source = greedy.PLAIN.replace('extern "C"', "#include <cupy/complex.cuh>\ntemplate <int N>")
    source += "__device__ int used_by_others;"
    kernel = cupy.RawModule(code=source, name_expressions=["mix<2>"]).get_function("mix<2>")
    kernel.max_dynamic_shared_size_bytes = 60000
    with enabled():
        assert mix_with(kernel, shared_mem=60000) == mix_with(kernel, 32)
    assert [record.op for record in fallbackguard.report()] == ["mix"]


@pytest.mark.parametrize("space", ["__constant__", "__device__"])
def test_a_cupy_kernel_that_shares_a_variable_is_declined(space):
    import cupy

    module = cupy.RawModule(code=f"{space} float WEIGHT;" + greedy.SOURCE)
    with pytest.raises(FallbackError, match="share the variable WEIGHT") as caught, enabled():
        mix_with(module.get_function("mix"))
    assert isinstance(caught.value, cupy.cuda.driver.CUDADriverError) and caught.value.status == 701


@pytest.mark.parametrize("force", [None, True])
def test_a_guard_hands_no_host_pointer_to_a_cupy_kernel(force):
    import cupy

    kernel = cupy.RawKernel("__device__ float WEIGHT;" + greedy.SOURCE, "mix")

    def layer(x):
        for threads in (32, 1024):
            kernel((1,), (threads,), (x.data_ptr(), x.data_ptr(), numpy.int32(3)))

    with pytest.raises(FallbackError):
        guard(layer, force=force)(torch.ones(1024, device="cuda"))
    torch.cuda.synchronize()


def test_triton_s_autotuner_chooses_as_without_us():
    import triton

    def chosen():
        configs = [
            triton.Config({"TILE": t}, num_stages=s, num_warps=8) for t, s in ((128, 9), (16, 2))
        ]
        tuned = triton.autotune(configs, key=[])(greedy.imported(greedy.PRODUCT).mix)
        a, out = torch.ones(8, 128, 128, device="cuda").half(), torch.zeros(128, 128, device="cuda")
        tuned[1,](a, a, out, 9)
        return tuned.best_config.kwargs

    assert enabled()(chosen)() == chosen() == {"TILE": 16} and not fallbackguard.report()


@pytest.mark.parametrize("was_used", [False, True])
@pytest.mark.parametrize("flags", [(), ("-s",), ("--default-stream=per-thread",), None], ids=str)
def test_a_library_with_its_own_runtime(flags, was_used, tmp_path):
    target = "sm_%d%d" % torch.cuda.get_device_capability()
    no_ptx = ("-gencode", f"arch={target.replace('sm', 'compute')},code={target}")
    linked = [f"-Xlinker={flag}" if flag == "-s" else flag for flag in flags or ()]
    built = greedy.nvcc(*(no_ptx if flags is None else linked))
    library = ctypes.CDLL(shutil.copy(built, tmp_path))

    def mix(threads):
        x = torch.ones(threads, device="cuda")
        torch.cuda.synchronize()
        library.run(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(x.data_ptr()), 1, threads, 3)
        torch.cuda.synchronize()
        return x[0].item()

    if was_used:
        assert mix(1024) == 1
    if flags is None:
        with pytest.raises(FallbackError, match="no PTX"), enabled():
            mix(1024)
    else:
        with enabled():
            assert mix(1024) == mix(32) > 1


FFI = r"""
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;
ffi::Error call(cudaStream_t stream, ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
  mix<<<1, x.element_count(), 0, stream>>>(x.typed_data(), y->typed_data(), 3);
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(Mix, call, ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>()
    .Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
"""
FROM_JAX = """
import ctypes, sys, jax
jax.ffi.register_ffi_target("mix", jax.ffi.pycapsule(ctypes.CDLL(sys.argv[1]).Mix), platform="CUDA")
mix = jax.jit(lambda x: jax.ffi.ffi_call("mix", jax.ShapeDtypeStruct(x.shape, x.dtype))(x) + 1)
print(len({float(mix(jax.numpy.ones(n))[0]) for n in (1024, 32, 1024)}), "torch" in sys.modules)
"""


@needs("jax")
def test_a_library_that_jax_calls(tmp_path):
    headers = python("-c", "import jax; print(jax.ffi.include_dir())").stdout.strip()
    built = greedy.nvcc("-std=c++17", f"-I{headers}", source=greedy.PLAIN + FFI)
    script = write(tmp_path / "a.py", FROM_JAX)
    done = python(
        "-m", "fallbackguard", "run", script, built, XLA_PYTHON_CLIENT_PREALLOCATE="false"
    )
    assert done.stdout == "1 False\n" and "relaunch" in done.stderr, done.stderr


@pytest.mark.parametrize("name", greedy.MAKERS)
def test_the_user_s_substitute_comes_before_a_relaunch(name):
    launch = greedy.MAKERS[name]()
    assert guard(lambda: launch("refused", 9), cpu=lambda: "mine")() == "mine"
