"""Real extensions, unedited, with each of their kernels refused in turn."""

import contextlib
import importlib
import os
import subprocess

import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled
from fallbackguard._core.launches import launch_hooks
from fallbackguard._launch import driver, ptx

from ..support import ROOT, Lambda, assert_same, has_modes, needs, python, write
from .rig import kernels_of, needs_rig, refusing, without_ptx

pytestmark = needs_rig


def leaves(*shapes, dtype=torch.float32):
    return [torch.rand(shape, dtype=dtype).cuda().requires_grad_() for shape in shapes]


def with_gradients(outputs, inputs):
    weights = [torch.linspace(0, 1, out.numel()).view(out.shape).to(out) for out in outputs]
    weights = [each / max(1, each.size(-1) // 256) for each in weights]  # Sums stay of one size.
    return [*outputs, *torch.autograd.grad(outputs, inputs, weights)]


def pointnet2():
    ops = importlib.import_module("pointnet2_ops.pointnet2_utils")
    points = torch.rand(3, 700, 3)
    points = torch.stack([points[0], (points[1] * 6).floor() / 10, points[2] * 0.05]).cuda()
    (features,) = leaves((3, 8, 700))

    def run():
        picks = ops.furthest_point_sample(points, 250)
        centres = ops.gather_operation(points.transpose(1, 2).contiguous(), picks)
        centres = centres.transpose(1, 2).contiguous()
        balls = [ops.ball_query(radius, 16, points, centres) for radius in (0.1, 0.2)]
        distances, nearest = ops.three_nn(points, centres)
        gathered = ops.gather_operation(features, picks)
        spread = ops.three_interpolate(gathered, nearest, distances)
        grouped = ops.grouping_operation(features, balls[0])
        return [picks, *balls, nearest, *with_gradients([spread, grouped], [features])]

    return run


def attention(channels):
    ops = importlib.import_module("MultiScaleDeformableAttention")
    value, places, weights = leaves((2, 36, 2, channels), (2, 7, 2, 2, 3, 2), (2, 7, 2, 2, 3))
    levels = [torch.tensor(each).cuda() for each in ([[5, 6], [2, 3]], [0, 30])]

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, *rest):
            ctx.given = (value, *levels, *rest)
            return ops.ms_deform_attn_forward(*ctx.given, 1)

        @staticmethod
        def backward(ctx, gradient):
            return tuple(ops.ms_deform_attn_backward(*ctx.given, gradient, 1))

    inputs = [value, places, weights]
    return lambda: with_gradients([Attention.apply(value, places * 1.4 - 0.2, weights)], inputs)


def dcn(padding):
    convolve = importlib.import_module("dcn_v2").dcn_v2_conv
    size = (5, 5 + 2 * padding[1])
    shapes = [(2, 4, 9, 9), (2, 36, *size), (2, 18, *size), (6, 4, 3, 3), (6,)]
    x, offset, *rest = inputs = leaves(*shapes)
    layer = ((2, 1), padding, (1, 2), 2)
    return lambda: with_gradients(
        [convolve(x, (offset * 16).round() / 4 - 2, *rest, *layer)], inputs
    )


def spline():
    from torch_spline_conv import spline_conv

    x, pseudo, weight = inputs = leaves((30, 4), (90, 2), (9, 4, 5))
    edges, sizes = torch.randint(30, (2, 90)).cuda(), torch.tensor([3, 3]).cuda()
    is_open = torch.ones(2, dtype=torch.uint8).cuda()
    return lambda: with_gradients([spline_conv(x, edges, pseudo, weight, sizes, is_open)], inputs)


def cluster():
    import torch_cluster as ops

    x, batch = torch.rand(900, 3).cuda(), torch.arange(3).repeat_interleave(300).cuda()
    row, col = ops.knn_graph(x, 3, batch)

    def run():
        torch.manual_seed(1)
        return [
            ops.radius(x, x, 0.2, batch, batch),
            ops.knn(x, x, 5, batch, batch),
            ops.fps(x, batch, 0.25),
            ops.nearest(x, x[::3].contiguous(), batch, batch[::3].contiguous()),
            ops.grid_cluster(x, x.new_full((3,), 0.2)),
            ops.random_walk(col, row, row[:20], 4),
        ]

    return run


def case(name, package, make, count):
    return pytest.param(make, count, marks=needs(package), id=name)


CASES = [
    case("pointnet2_ops", "pointnet2_ops", pointnet2, 9),
    *[
        case(f"attention {n}", "MultiScaleDeformableAttention", lambda n=n: attention(n), 2)
        for n in (32, 64, 30, 71, 1025, 2048)  # Each has a backward kernel of its own.
    ],
    case("DCNv2", "dcn_v2", lambda: dcn((1, 1)), 3),
    case("DCNv2, two paddings", "dcn_v2", lambda: dcn((1, 2)), 3),
    case("torch_spline_conv", "torch_spline_conv", spline, 6),
    case("torch_cluster", "torch_cluster", cluster, 6),
]


@pytest.mark.parametrize("way", ["relaunch", "default", "no PTX", 'no PTX, prefer="gpu"'])
@pytest.mark.parametrize("make, count", CASES)
def test_each_kernel_in_turn(make, count, way, monkeypatch, capfd):
    monkeypatch.setattr(driver, "register_limit", lambda: 32768)
    run = make()
    healthy = run()
    with enabled():
        images = [image for each in launch_hooks.extensions() for image in each.images()]
        texts = [image.text() for image in images if image.is_ptx]
    kernels = [k for k in kernels_of(run) if any(f".entry {k}(" in text for text in texts)]
    kernels = [k for k in kernels if not k.startswith("_ZN2at")]  # torchvision has copies of these.
    # Only older builds of DCNv2 have a kernel that works out cuBLAS's pointers.
    assert len([k for k in kernels if "createBatchGemmBuffer" not in k]) == count, kernels
    for kernel in kernels:
        fallbackguard.reset()
        prefer = "gpu" if way == "relaunch" or "gpu" in way else None
        is_in_no_op = make is spline and "_bw" in kernel and has_modes()  # C++ backward code.
        # A substitute serves only if a tiny call can be launched, to compare it with.
        is_compared = make not in (spline, cluster) and "col2im_gpu_kernel_" not in kernel
        over = 32 if is_compared and "PTX" in way else 0
        with refusing(kernel, over), without_ptx() if "PTX" in way else contextlib.ExitStack():
            if is_in_no_op and "PTX" in way:
                with pytest.raises(FallbackError, match=r"force=\[that op\]"):
                    enabled(prefer=prefer)(run)()
                with enabled(force=["spline_basis", "spline_weighting"]):
                    assert_same(run(), healthy, 1e-4)
                continue
            with enabled(prefer=prefer):
                assert_same([run(), run()], [healthy] * 2, 1e-4)
        records = fallbackguard.report()
        assert ptx.short_name(kernel) in {record.kernel for record in records}
        routes = {record.route for record in records}
        if way != "default":
            assert routes == {"relaunch"} if way == "relaunch" else "relaunch" not in routes
        elif make is cluster:  # The ops of torch_spline_conv are in scripts, and so are relaunched.
            assert routes == {"cpu"} and all(record.unused_stand_in for record in records)
        else:
            assert routes == {"relaunch"}
    assert "error in" not in capfd.readouterr().out


@needs("torch_cluster")
def test_a_remembered_op_is_relaunched_once_the_gpu_is_preferred(tmp_path):
    run = cluster()
    healthy = run()
    for prefer, forget in (("cpu", False), ("gpu", True), ("gpu", False)):
        with refusing("knn_kernel"), enabled(prefer=prefer, decisions=tmp_path / "board.json"):
            assert_same(run(), healthy)
        assert ("relaunch" in {r.route for r in fallbackguard.report()}) == (prefer == "gpu")
        if forget:
            fallbackguard.reset()


@needs("torch_cluster")
def test_graclus_s_host_loop_ends_and_its_shared_flag_is_not_copied():
    from torch_cluster import graclus_cluster

    row, col = torch.tensor([[0, 1, 2, 3], [1, 0, 3, 2]]).cuda()
    with refusing("colorize_kernel"), enabled(prefer="gpu"):
        assert graclus_cluster(row, col).tolist() == [0, 0, 2, 2]
    (record,) = fallbackguard.report()
    assert record.route == "cpu" and "may share the variable" in record.error


@needs("torch_spline_conv", "torch_geometric")
@pytest.mark.parametrize("prefer", ["cpu", "gpu"])
def test_spline_conv_s_backward_under_guard(prefer):
    from torch_spline_conv import spline_basis, spline_weighting

    x, pseudo, weight = inputs = leaves((90, 4), (90, 2), (9, 4, 5))
    settings = (torch.tensor([3, 3]).cuda(), torch.ones(2, dtype=torch.uint8).cuda(), 1)
    model = Lambda(lambda x: spline_weighting(x, weight, *spline_basis(pseudo, *settings)))
    healthy, guarded = with_gradients([model(x)], inputs), fallbackguard.guard(model, prefer=prefer)
    route = "relaunch" if prefer == "gpu" or has_modes() else "cpu"
    for _ in range(3):
        with refusing("spline_weighting_bw_x"):
            assert_same(with_gradients([guarded(x)], inputs), healthy, 1e-4)
    assert [r.route for r in fallbackguard.report()] == [route]


@needs("torch_spline_conv", "torch_geometric")
def test_pyg_s_spline_conv():
    import torch_geometric

    if not torch_geometric.__version__.startswith(("2.6", "2.7")):
        pytest.skip("this PyG does not use torch_spline_conv")
    layer = torch_geometric.nn.SplineConv(4, 5, 2, 3).cuda()
    (x, pseudo), edges = leaves((30, 4), (90, 2)), torch.randint(30, (2, 90)).cuda()
    inputs = [x, *layer.parameters()]
    healthy, guarded = with_gradients([layer(x, edges, pseudo)], inputs), fallbackguard.guard(layer)
    for _ in range(3):
        with refusing("spline_weighting_bw_x"):
            assert_same(with_gradients([guarded(x, edges, pseudo)], inputs), healthy, 1e-4)
    assert fallbackguard.report()[0].calls == 3


GREEDY = """
import ctypes, sys, torch, fallbackguard
from fallbackguard._launch import driver

function = getattr(ctypes.CDLL(sys.argv[1]), sys.argv[2])
start = torch.rand(2048, 96).cuda()

def mix(threads):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        rows = start.clone()
        stream = torch.cuda.current_stream().cuda_stream
        function(ctypes.c_void_p(rows.data_ptr()), threads, ctypes.c_void_p(stream))
        return rows.cpu()

if sys.argv[3] == "Nano":
    driver.register_limit = lambda: 32768
healthy = mix(256)
try:
    with fallbackguard.enabled():
        assert torch.equal(mix(1024), healthy) and not torch.equal(healthy, start.cpu())
    (record,) = fallbackguard.report()
    print(record.kernel, record.registers > 64, record.register_cap)
except fallbackguard.FallbackError as error:
    print(error)
"""


@pytest.mark.parametrize(
    "function, limit, words",
    [
        ("mix_and_print", "own", "greedy_mix True 64\n"),
        ("mix_or_exit", "own", "greedy_mix True 64\n"),
        ("mix_or_exit", "Nano", "greedy_mix True 32\n"),
        ("mix_with_a_constant", "own", "not relaunched: it may share the variable decay"),
    ],
)
def test_a_kernel_that_the_gpu_itself_refuses(function, limit, words, tmp_path):
    library = os.path.join(ROOT, "build", "careless.so")
    done = python(write(tmp_path / "mix.py", GREEDY), library, function, limit, LD_PRELOAD="")
    status = 3 if "not relaunched" in words else 0  # The library exits, as it does without us.
    said = done.stderr if status else done.stdout
    assert done.returncode == status and words in said, done.stdout + done.stderr


MARKED = """
#include <cooperative_groups.h>
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TARGET (__CUDA_ARCH__ + 1)
#elif defined(__CUDA_ARCH__)
#define TARGET __CUDA_ARCH__
#else
#define TARGET 0
#endif
#define BLOCKS cooperative_groups::this_cluster().num_blocks()

// Too greedy for 1024 threads. It stores MARK in the first value.
extern "C" __global__ void DIMS marked(float *rows, int rounds) {
  float *row = rows + 1 + 96 * (blockIdx.x * blockDim.x + threadIdx.x), live[96];
  #pragma unroll
  for (int i = 0; i < 96; i++) live[i] = row[i];
  for (int round = 0; round < rounds; round++) {
    #pragma unroll
    for (int i = 0; i < 96; i++) live[i] = 0.5f * (live[i] + live[(i + 1) % 96]);
  }
  #pragma unroll
  for (int i = 0; i < 96; i++) row[i] = live[i];
  rows[0] = MARK;
}
extern "C" void run(float *rows, int threads) { marked<<<2, threads>>>(rows, 3); }
extern "C" int set(int attribute, int value) {
  return cudaFuncSetAttribute(marked, cudaFuncAttribute(attribute), value);
}
"""
MARK = """
import ctypes, sys, torch, fallbackguard
from fallbackguard._launch import driver

library = ctypes.CDLL(sys.argv[1])

def mark(threads):
    rows = torch.zeros(1 + 96 * 2048).cuda()
    library.run(ctypes.c_void_p(rows.data_ptr()), threads)
    return int(rows[0].item())
"""
HEALTHY_AND_REFUSED = """
if sys.argv[2:]:  # The cluster's width, height and depth.
    assert [library.set(11, 2), library.set(12, 1), library.set(13, 1)] == [0, 0, 0]
healthy = mark(32)
try:
    with fallbackguard.enabled():
        assert mark(1024) == healthy
    print(healthy, fallbackguard.report()[0].route)
except fallbackguard.FallbackError as error:
    print(healthy, " ".join(str(error).split()))
"""
CARVE_OUTS = """
launch, seen = driver.launch, []

def spy(function, *rest):
    seen.append(driver.function_attribute(function, driver.CARVE_OUT))
    launch(function, *rest)

driver.launch = spy
for percent in (25, 100, -1):
    assert library.set(9, percent) == 0
    with fallbackguard.enabled():
        assert mark(1024) == mark(32)
print(seen)
"""


def run_marked(folder, script, targets, *arguments, mark="TARGET", dims=""):
    """Build MARKED for targets such as `90a:sm_90a`, and return what a script prints with it."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a GPU of capability 9.0")
    options = [f"-gencode=arch=compute_{each.replace(':', ',code=')}" for each in targets.split()]
    options += [f"-DMARK={mark}", f"-DDIMS={dims}", "-cudart=shared", "-shared", "-Xcompiler=-fPIC"]
    library = folder / "libmarked.so"
    subprocess.check_call(["nvcc", *options, write(folder / "marked.cu", MARKED), "-o", library])
    done = python(write(folder / "mark.py", MARK + script), library, *arguments, LD_PRELOAD="")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "targets, words",
    [
        ("90a:sm_90a 90a:compute_90a 90:compute_90", "901 relaunch"),
        ("90:sm_90 90a:compute_90a 90:compute_90", "900 relaunch"),
        ("90a:compute_90a", "901 relaunch"),
        ("80:compute_80", "800 relaunch"),
        ("80:sm_90 80:compute_80 90:compute_90", "800 relaunch"),
        ("90a:sm_90a 90:compute_90", "built for sm_90a, and has no PTX for that target"),
        ("90a:compute_90a 90:compute_90", "for compute_90 and compute_90a"),
    ],
)
def test_a_relaunch_is_of_the_target_that_the_driver_picked(targets, words, tmp_path):
    assert words in run_marked(tmp_path, HEALTHY_AND_REFUSED, targets)


def test_a_cluster_size_that_is_set_at_run_time_is_declined(tmp_path):
    out = run_marked(tmp_path, HEALTHY_AND_REFUSED, "90:compute_90", "set", mark="BLOCKS")
    assert out.startswith("2 ") and "it uses clusters" in out


def test_a_cluster_size_in_the_source_is_kept(tmp_path):
    options = {"mark": "BLOCKS", "dims": "__cluster_dims__(2)"}
    assert run_marked(tmp_path, HEALTHY_AND_REFUSED, "90:compute_90", **options) == "2 relaunch\n"


def test_each_relaunch_has_the_carve_out_that_was_last_set(tmp_path):
    assert run_marked(tmp_path, CARVE_OUTS, "90:compute_90") == "[25, 100, -1]\n"
