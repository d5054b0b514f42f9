"""Real kernels that must never be given host pointers, and ops that write to an argument."""

import ctypes
import os

import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled, guard

from ..support import ROOT, assert_same, needs, needs_torch
from .rig import careless, needs_rig, refusing, without_ptx

pytestmark = needs_rig


def fill_then_mix(x, name="mix_or_exit"):
    """Two kernels of careless.cu, on whichever device `x` is."""
    library, rows = ctypes.CDLL(os.path.join(ROOT, "build", "careless.so")), x.clone()
    library.fill_unchecked(ctypes.c_void_p(rows.data_ptr()), 32)
    getattr(library, name)(ctypes.c_void_p(rows.data_ptr()), 256, None)
    return rows


def assert_the_gpu_lives():
    torch.cuda.synchronize()
    with enabled():
        assert careless("fill_unchecked")(torch.ones(1).cuda()).sum().item() == 32


@pytest.mark.parametrize("force", [None, True])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_function_with_no_ptx_gives_a_clear_error(where, force):
    def mix(x):  # With no substitute, a library that exits on a refusal does so.
        return fill_then_mix(x, "mix_or_exit" if force else "mix_and_print")

    steps = (mix, torch.clone) if where == "forward" else (torch.clone, mix)

    class Name(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: steps[0](x))
        backward = staticmethod(lambda ctx, gradient: steps[1](gradient))

    x = torch.rand(2048, 96).cuda().requires_grad_()
    with refusing("greedy_mix"), without_ptx(), pytest.raises(FallbackError, match="no CPU path"):
        guard(Name.apply, force=force)(x).backward(x.detach())
    assert_the_gpu_lives()


@needs_torch(getattr(torch, "library", None), "custom_op")
@pytest.mark.parametrize("devices", [None, "cuda"])
def test_a_python_op_is_relaunched_or_gives_a_clear_error(devices):
    @torch.library.custom_op(f"gpu_tests::mix_{devices}", mutates_args=(), device_types=devices)
    def op(x: torch.Tensor) -> torch.Tensor:
        return fill_then_mix(x)

    x = torch.rand(2048, 96).cuda()
    healthy = op(x)
    with refusing("greedy_mix"), enabled():
        assert_same([op(x), op(x)], [healthy] * 2, 0)
        report = fallbackguard.report()
        assert [record.route for record in report] == ["relaunch"] and not report.failures
        fallbackguard.reset()
        with without_ptx(), pytest.raises(FallbackError, match="no PTX"):
            op(x)
    assert_the_gpu_lives()


@needs("torch_scatter")
@pytest.mark.parametrize(
    "kernel, reduce", [("segment_csr", "sum"), ("scatter_kernel", "max"), ("_arg_", "max")]
)
def test_torch_scatter_s_out(kernel, reduce):
    import torch_scatter

    x, start = torch.rand(12, 3).cuda().requires_grad_(), torch.rand(3, 3).cuda()
    pointers, index = torch.tensor([0, 2, 7, 12]).cuda(), torch.arange(12).cuda() % 3

    def run():
        out = start.clone()
        if kernel == "segment_csr":
            found = torch_scatter.segment_csr(x, pointers, out, reduce)
        else:
            found = torch_scatter.scatter(x, index, 0, out, reduce=reduce)
        assert found is out
        return [*torch.autograd.grad(out, x, start), out]

    healthy = run()
    with refusing(kernel), enabled():
        assert_same([run(), run()], [healthy] * 2)
    assert {record.route for record in fallbackguard.report()} == {"relaunch"}


@pytest.mark.parametrize("prefer", ["cpu", "gpu"])
def test_a_function_that_calls_a_model(prefer):
    upsample = torch.nn.Upsample(None, 2.0, "bilinear", False)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), upsample).cuda()
    x, predict = torch.rand(1, 3, 8, 8).cuda(), guard(lambda x: model(x), prefer=prefer)
    healthy = model(x)
    with refusing("upsample_bilinear2d"):
        assert_same([predict(x), predict(x)], [healthy] * 2)
    assert [(r.route, r.calls) for r in fallbackguard.report()] == [(prefer, 2)]
