"""Failures that a big GPU has by itself. They need no rig."""

import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import enabled

from ..support import assert_same, needs_torch

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    needs_torch(torch, "compile"),
]


def padded(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(F.pad(x, (2, 1), "reflect").pow(2).sum(), x)[0]


def attention(x):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if x.is_cuda else SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x, x)


def shrunk(x):
    return F.interpolate(x, (8, 8), mode="bilinear", antialias=True)


@pytest.mark.parametrize(
    "fn, large, small",
    [
        (padded, (70000, 5), (7, 5)),
        (attention, (1, 70000, 3, 8), (1, 7, 3, 8)),
        (shrunk, (1, 3, 1000, 1000), (1, 3, 32, 32)),
    ],
)
def test_a_large_call_is_rescued_and_a_small_one_stays(fn, large, small):
    x, y = torch.rand(large), torch.rand(small)
    try:
        fn(x.cuda()).sum().item()
        pytest.skip("this torch has no such limit")
    except RuntimeError:
        pass
    with enabled(also=["launch_config"]):
        assert_same(fn(x.cuda()), fn(x).cuda(), 1e-4)
        assert_same(fn(y.cuda()), fn(y).cuda(), 1e-3)
    assert [(r.reason, r.calls) for r in fallbackguard.report()] == [("launch_config", 1)]


def test_a_fused_script_is_rescued_and_reported():
    names = [f"x{n}" for n in range(100)]
    steps = "".join(f"    y = y * {name} + {name}\n" for name in names + names[::-1])
    chain = torch.jit.CompilationUnit(
        f"def chain({', '.join(names)}):\n    y = x0\n{steps}    return y\n"
    ).chain
    inputs = list(torch.rand(100, 4096, dtype=torch.float64).unbind())
    with torch.jit.optimized_execution(False):
        healthy = chain(*inputs).cuda()
    inputs = [each.cuda() for each in inputs]
    with enabled():
        for _ in range(5):
            assert_same(chain(*inputs), healthy, 1e-12)
    assert [record.op for record in fallbackguard.report()] == ["fused kernel of chain"]
