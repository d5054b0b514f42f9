"""Refused backward kernels in sibling branches. Old torch runs one's step inside the other's."""

import mock_cuda
import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import enabled, guard

KERNELS = "DepthwiseConvolutionUpdateGradInput|depthwise2d_backward|upsample_bilinear2d_out"


def depthwise(x, weight):
    return F.conv2d(x, weight, groups=x.size(1))


class Resizing(torch.autograd.Function):
    """Its backward calls an op that is refused."""

    @staticmethod
    def forward(ctx, x, weight):
        return x[:, :, 2:, 2:].clone()

    @staticmethod
    def backward(ctx, gradient):
        return F.interpolate(gradient, size=(8, 8), mode="bilinear", align_corners=False), None


class Joining(torch.autograd.Function):
    """It hands each branch a gradient with no kernel, since the mock's compute nothing."""

    @staticmethod
    def forward(ctx, gradient, *branches):
        ctx.gradient, ctx.count = gradient, len(branches)
        return branches[0].clone()

    @staticmethod
    def backward(ctx, _):
        return (None, *[ctx.gradient] * ctx.count)


def gradients(branches, device):
    torch.manual_seed(0)
    weight, gradient = torch.rand(4, 1, 3, 3).to(device), torch.rand(2, 4, 6, 6).to(device)
    inputs = [torch.rand(2, 4, 8, 8).to(device).requires_grad_() for _ in branches]
    joined = Joining.apply(gradient, *[branch(x, weight) for branch, x in zip(branches, inputs)])
    return [found.cpu() for found in torch.autograd.grad(joined, inputs, gradient)]


@pytest.fixture(autouse=True)
def refused():
    mock_cuda.refuse(KERNELS)
    yield
    mock_cuda.refuse("")


@pytest.mark.parametrize("other", [depthwise, Resizing.apply], ids=["op", "Function"])
@pytest.mark.parametrize("way", ["guard", "enabled"])
def test_each_branch_is_rescued(way, other):
    branches = [other, depthwise, other, depthwise]
    expected = gradients(branches, "cpu")
    for _ in range(10):  # Autograd's threads race.
        fallbackguard.reset()
        if way == "guard":
            found = gradients([guard(lambda *args, f=f: f(*args)) for f in branches], "cuda")
        else:
            with enabled():
                found = gradients(branches, "cuda")
        assert all(map(torch.allclose, found, expected))
