"""Kernels that no GPU can launch as they are asked for, in each framework, beside builds that fit.

Each `make` returns `launch(variant, rounds)`, which gives the result. The variant "refused" is too
large, "fits" is that kernel built to fit, and "small" is a healthy launch of next to no work.
"""

import ctypes
import functools
import importlib.util
import os
import subprocess
import tempfile

import numpy

BLOCKS, LIVE = 132, 96
SOURCE = r"""
extern "C" __global__ void mix(const float *x, float *y, int rounds) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  float live[96], total = 0;
  _Pragma("unroll") for (int i = 0; i < 96; i++) live[i] = x[at] * (i + 1);
  for (int round = 0; round < rounds; round++) {
    _Pragma("unroll")
    for (int i = 0; i < 96; i++) live[i] = WEIGHT * (live[i] + live[(i + 1) % 96]);
  }
  _Pragma("unroll") for (int i = 0; i < 96; i++) total += live[i] * (i % 3);
  y[at] = total;
}
"""
PLAIN = "#define WEIGHT 0.5f\n" + SOURCE
HOST = r"""
extern "C" void run(const float *x, float *y, int blocks, int threads, int rounds) {
  mix<<<blocks, threads>>>(x, y, rounds);
}
"""
SHAPES = {"refused": (BLOCKS, 1024), "fits": (BLOCKS, 1024), "small": (1, 32)}


def values():
    return numpy.random.RandomState(0).rand(BLOCKS * 1024).astype("float32")


@functools.lru_cache(maxsize=None)
def nvcc(*flags, source=PLAIN + HOST):
    """The path of a library that is built with nvcc's defaults, and so has its own runtime."""
    folder = tempfile.mkdtemp()
    with open(os.path.join(folder, "mix.cu"), "w") as file:
        file.write(source)
    command = ["nvcc", "-w", "-shared", "-Xcompiler", "-fPIC", *flags, "mix.cu", "-o", "libmix.so"]
    subprocess.check_call(command, cwd=folder, env=dict(os.environ, LD_PRELOAD=""))
    return os.path.join(folder, "libmix.so")


def imported(source):
    """Triton reads a kernel from its file."""
    path = os.path.join(tempfile.mkdtemp(), "kernels.py")
    with open(path, "w") as file:
        file.write(source)
    spec = importlib.util.spec_from_file_location("kernels", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def make_nvcc():
    import cupy

    target = f"-arch=sm_{cupy.cuda.Device().compute_capability}"
    x, y = cupy.asarray(values()), cupy.zeros(BLOCKS * 1024, "float32")
    greedy, capped = (ctypes.CDLL(nvcc(target, *more)) for more in ([], ["-maxrregcount=64"]))
    places = [ctypes.c_void_p(each.data.ptr) for each in (x, y)]

    def launch(variant, rounds):
        (capped if variant == "fits" else greedy).run(*places, *SHAPES[variant], rounds)
        return y

    return launch


def make_cupy():
    import cupy

    x, y = cupy.asarray(values()), cupy.zeros(BLOCKS * 1024, "float32")
    greedy, capped = (cupy.RawKernel(PLAIN, "mix", more) for more in ((), ("--maxrregcount=64",)))

    def launch(variant, rounds):
        blocks, threads = SHAPES[variant]
        (capped if variant == "fits" else greedy)(
            (blocks,), (threads,), (x, y, numpy.int32(rounds))
        )
        return y

    return launch


def make_numba():
    from numba import cuda

    names = [f"v{n}" for n in range(LIVE)]
    lines = ["from numba import cuda, float32", "def mix(x, y, rounds):", " at = cuda.grid(1)"]
    lines += [f" {name} = x[at] * float32({n + 1})" for n, name in enumerate(names)]
    lines += [" for _ in range(rounds):"]
    lines += [f"  {a} = float32(0.5) * ({a} + {b})" for a, b in zip(names, names[1:] + names)]
    lines += [f" y[at] = {' + '.join(names)}"]
    mix = imported("\n".join(lines)).mix
    x, y = cuda.to_device(values()), cuda.to_device(numpy.zeros(BLOCKS * 1024, "float32"))
    greedy, capped = cuda.jit(mix), cuda.jit(mix, max_registers=64)

    def launch(variant, rounds):
        (capped if variant == "fits" else greedy)[SHAPES[variant]](x, y, rounds)
        return y

    return launch


PRODUCT = """
import triton, triton.language as tl

@triton.jit
def mix(a, b, out, rounds, TILE: tl.constexpr):
    i = tl.arange(0, TILE)
    at = i[:, None] * TILE + i[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(rounds):
        tile = step % 8 * TILE * TILE
        total = tl.dot(tl.load(a + tile + at), tl.load(b + tile + at), total)
    tl.store(out + tl.program_id(0) * TILE * TILE + at, total)
"""


def make_triton():
    import torch
    from triton.runtime.errors import OutOfResources

    mix = imported(PRODUCT).mix
    a, b = torch.from_numpy(numpy.resize(values(), (2, 8, 128, 128))).half().cuda()
    y = torch.zeros(BLOCKS, 128, 128, device="cuda")
    settings = {"refused": (128, 12), "small": (16, 2)}

    def launch(variant, rounds):
        tile, stages = settings[variant]
        mix[SHAPES[variant][:1]](a, b, y, rounds, tile, num_stages=stages, num_warps=8)
        return y

    for stages in range(4, 0, -1):  # Each stage takes 64 kB.
        settings["fits"] = (128, stages)
        try:
            launch("fits", 9)
        except OutOfResources:
            continue
        settings["refused"] = (128, stages + 2)
        return launch


MAKERS = {"nvcc": make_nvcc, "cupy": make_cupy, "numba": make_numba, "triton": make_triton}
