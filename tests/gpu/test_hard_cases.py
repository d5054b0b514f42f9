import contextlib
import copy
import gc
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fallbackguard
from fallbackguard import FallbackError, enabled, guard

from ..support import RESIZE, assert_same, fallen, has_modes, image, output_of, python, resize
from .rig import kernels_of, needs_rig, refusing

pytestmark = needs_rig


@pytest.mark.parametrize("how", ["enabled", "guard"])
def test_autocast_with_a_grad_scaler(device, how):
    def middle(x, weight):
        return F.conv2d(resize(x), weight).softmax(1)

    x, weights = image(device), [image(device, 3, 3, 1, 1), image(device, 4, 3, 1, 1)]

    def step(fn):
        first, second = (nn.Parameter(weight.clone()) for weight in weights)
        optimizer, scaler = (
            torch.optim.SGD([first, second], lr=1),
            torch.amp.GradScaler(init_scale=64),
        )
        with torch.autocast("cuda"):
            out = fn(F.conv2d(x, first), second)
        scaler.scale(out[:, 0].mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        return [out, first, second]

    healthy = step(middle)
    if how == "guard":
        with refusing(RESIZE):
            assert_same(step(guard(middle)), healthy, 2e-3)
    else:
        with refusing(f"{RESIZE}|softmax|SoftMax|multi_tensor_apply|amp_update"), enabled():
            assert_same(step(middle), healthy, 2e-3)
        assert {RESIZE, "softmax", "_amp_update_scale_"} <= fallen()


def test_whichever_of_batch_norm_s_kernels_is_refused_statistics_move_once(device):
    x, norm = image(device), nn.BatchNorm2d(3).to(device)

    def run():
        layer = copy.deepcopy(norm)
        with torch.backends.cudnn.flags(enabled=False):
            return [layer(x), layer(x), layer.running_mean, layer.running_var]

    healthy, kernels = run(), kernels_of(run)
    assert len(kernels) > 2
    for kernel in kernels:
        fallbackguard.reset()
        with refusing(kernel), enabled():
            assert_same(run(), healthy, 1e-4)
        assert fallen()


def test_an_in_place_op_that_got_half_way_is_not_rerun(device):
    tensors = [torch.ones(3).to(device), torch.ones(3).double().to(device)]
    doubles = set(kernels_of(lambda: tensors[1].add_(1)))
    with refusing("|".join(doubles)), enabled(), pytest.raises(
        FallbackError, match="changes its input"
    ):
        torch._foreach_add_(tensors, 1)


def test_copies_need_no_kernel(device):
    x = image(device, 6, 8)
    healthy, target = x[::2, 1::3].t() * 2, x.clone()
    with refusing("."), enabled():
        result = x[::2, 1::3].t() * 2
        target[::2, 1::3].mul_(2)
    assert_same([result, target[::2, 1::3].t(), target[1]], [healthy, healthy, x[1]], 0)


def test_device_generators_repeat_and_the_cpu_s_is_untouched(device):
    generator = torch.Generator(device)

    def draws():
        generator.manual_seed(1)
        torch.cuda.manual_seed(2)
        return [
            torch.randn(5000, device=device, generator=g)
            for g in (generator, generator, None, None)
        ]

    state = torch.get_rng_state()
    with refusing("distribution"), enabled():
        first, again = draws(), draws()
    assert_same(first, again, 0)
    assert fallen() == {"randn"} and torch.equal(state, torch.get_rng_state())
    assert len({draw[0].item() for draw in first}) == 4
    assert all(abs(draw.mean()) < 0.06 and abs(draw.std() - 1) < 0.05 for draw in first)


def test_ops_with_no_cpu_kernel_are_rescued_whole_or_raise(device):
    cell, x = nn.LSTMCell(4, 3).to(device), image(device, 2, 4)
    healthy = cell(x)
    with refusing("lstm_cell_forward"), enabled():
        assert_same(cell(x), healthy)
    fallbackguard.reset()
    expected = torch.autograd.grad(cell(x)[0].sum(), cell.weight_ih)
    # Old torch's way recomputes the whole cell, which the CPU can do.
    raises = pytest.raises(FallbackError, match="_fused_lstm")
    with refusing("lstm_cell_backward"), raises if has_modes() else contextlib.ExitStack():
        with enabled():
            assert_same(torch.autograd.grad(cell(x)[0].sum(), cell.weight_ih), expected)


@pytest.mark.parametrize("prefer", ["cpu", "gpu"])
def test_side_streams(device, prefer):
    side, base = torch.cuda.Stream(), image(device, 4, 16, 128, 128)

    def run():
        results = []
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for turn in range(4):
                torch.cuda._sleep(20_000_000)  # The input is not ready when the rescue begins.
                x = (base + turn).requires_grad_(turn % 2 == 1)
                out = F.interpolate(x, (200, 200), mode="bilinear")
                results += [out] + list(
                    torch.autograd.grad(out.pow(2).sum(), x) if turn % 2 else []
                )
        torch.cuda.current_stream().wait_stream(side)
        return results

    healthy = run()
    with refusing(RESIZE), enabled(prefer=prefer):
        assert_same(run(), healthy, 1e-4)


def test_graph_capture_works_when_healthy_and_refuses_a_rescue(device):
    x, graph = image(device), torch.cuda.CUDAGraph()
    with enabled(force=[RESIZE]):
        with torch.cuda.graph(graph):
            out = F.dropout(x, 0.0) + 1
        graph.replay()
        assert_same(out, x + 1)
        with pytest.raises(FallbackError, match="graph is being captured"):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                resize(x + 1)


def test_a_launch_refused_during_capture_says_so():
    # CUDA objects only as the capture ends, and that leaves torch on the capturing stream.
    source = """
import torch, fallbackguard
x = torch.rand(1, 1, 2, 2).cuda()
with fallbackguard.enabled(), torch.cuda.graph(torch.cuda.CUDAGraph()):
    torch.nn.functional.interpolate(x + 1, 5, mode="bilinear")
"""
    last = python("-c", source, REFUSE_KERNELS=RESIZE).stderr.rpartition("Traceback")[2]
    assert "FallbackError" in last and "CUDA graph" in last


def test_data_parallel(device):
    model, x = (
        nn.Sequential(nn.Conv2d(3, 2, 1), nn.Upsample(9, mode="bilinear")).to(device),
        image(device),
    )
    healthy = model(x)
    with refusing(RESIZE):
        # Naming one GPU twice still makes replicas, each in its thread.
        assert_same(nn.DataParallel(guard(model), [0, 0])(x), healthy)
        with enabled():
            assert_same(nn.DataParallel(model, [0, 0])(x), healthy)


def test_a_real_out_of_memory_error():
    source = """
import torch, fallbackguard
big, small = torch.rand(12000, 3).cuda(), torch.rand(10, 3).cuda()
farthest = fallbackguard.guard(lambda x: (x[:, None, 0] - x[:, 0]).max(1)[0], also=["oom"])
healthy = farthest(big)
torch.cuda.empty_cache()
torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.get_device_properties(0).total_memory)
assert torch.equal(farthest(big), healthy)
farthest(small)

image, column = torch.rand(1, 1, 4000, 4000).cuda(), torch.rand(2, 1, 15, 15).cuda().double()
with fallbackguard.enabled(also=["oom"]), torch.backends.cudnn.flags(enabled=False):
    out = torch.nn.functional.conv2d(image[..., :800, :800].double(), column)
    torch.nn.functional.conv2d(image[..., :20, :20].double(), column)
assert out.is_cuda
print(*sorted((r.op, r.reason, r.calls) for r in fallbackguard.report()))
"""
    assert output_of("-c", source).strip() == "('<lambda>', 'oom', 1) ('conv2d', 'oom', 1)"


def test_a_dead_context_is_never_retried():
    source = """
import re, torch, fallbackguard
x = torch.rand(3).cuda()
try:
    with fallbackguard.enabled(also=["oom", "no_kernel", "launch_config", re.compile(".")]):
        fallbackguard.guard(lambda x: x[torch.tensor([99]).to(x.device)].item())(x)
except RuntimeError as error:
    print("device-side assert" in str(error), isinstance(error, fallbackguard.FallbackError))
"""
    assert output_of("-c", source).split()[-2:] == ["True", "False"]


def test_memory_is_flat_over_100000_rescues(device):
    if not has_modes():
        pytest.skip("the forward path is the same on old torch")
    base = image(device, 1, 2, 64, 64)

    def memory_after(calls):
        for call in range(calls):
            F.interpolate(
                base[:, :, : 2 + call % 61], (2 + call % 59, 2 + call % 47), mode="bilinear"
            )
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf(
                "SC_PAGE_SIZE"
            ), torch.cuda.memory_allocated()

    with refusing(RESIZE), enabled():
        before, after = memory_after(5000), memory_after(100000)
    print(f"FIGURE memory growth: host {after[0] - before[0]} B, GPU {after[1] - before[1]} B")
    assert after[0] - before[0] < 4 * 2**20 and after[1] == before[1]
    assert sum(record.calls for record in fallbackguard.report()) == 105000
