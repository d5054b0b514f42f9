"""Training on the mock: which backward steps are isolated, and what becomes of the others."""

import mock_cuda
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fallbackguard
from fallbackguard import enabled, guard

from ..support import Lambda, has_modes, resize

DEPTHWISE = "DepthwiseConvolutionUpdateGradInput|depthwise2d_backward"
needs_autocast = pytest.mark.skipif(not hasattr(torch.cuda, "amp"), reason="needs autocast")


@pytest.fixture(autouse=True)
def healthy_afterwards():
    yield
    mock_cuda.refuse("")


def peak_under_autocast():
    layers = [(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.GroupNorm(4, 16)) for _ in range(6)]
    model = nn.Sequential(*[layer for pair in layers for layer in pair]).cuda()
    x = torch.ones(4, 16, 32, 32).cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.amp.autocast():
        y = model(x)
    y.backward(y.detach())
    return torch.cuda.max_memory_allocated() - before


@needs_autocast
def test_autocast_needs_no_more_memory_in_a_scope():
    assert 0 < enabled()(peak_under_autocast)() <= 1.01 * peak_under_autocast()


@needs_autocast
@pytest.mark.skipif(has_modes(), reason="torch 2 rescues the backward op by itself")
def test_a_step_that_is_not_isolated_is_narrowed():
    mock_cuda.refuse(DEPTHWISE, over=128)
    enabled()(peak_under_autocast)()
    assert {record.route for record in fallbackguard.report()} == {"relaunch"}


@pytest.mark.skipif(has_modes(), reason="torch 2 rescues the backward op by itself")
def test_a_refused_depthwise_step_leaves_other_convolutions_on_the_gpu():
    def step(groups):
        x = torch.rand(2, 8, 16, 16).cuda().requires_grad_()
        with enabled() as scope:
            nn.Conv2d(8, 8, 3, groups=groups, dilation=1).cuda()(x).sum().backward()
        return [record.op for record in scope.report()]

    mock_cuda.refuse(DEPTHWISE)
    assert step(groups=8) == ["conv2d_backward"]
    try:
        assert step(groups=1) == []
    except RuntimeError as error:  # The step has reached an old wheel's built-in cuBLAS.
        assert "cublas" in str(error).lower()


@pytest.mark.skipif(not has_modes(), reason="a scope must cover old torch's second-order pass")
@pytest.mark.parametrize("first_pass", ["grad", "backward"])
@pytest.mark.filterwarnings("ignore")
def test_a_guard_covers_the_graph_of_its_gradients(first_pass):
    critic = guard(Lambda(lambda x: resize(F.pad(x.tanh(), (0, 9))).tanh()), prefer="gpu")
    x = torch.rand(2, 4, 24, 24).cuda().requires_grad_()
    mock_cuda.refuse("upsample_bilinear2d", over=128)
    if first_pass == "grad":
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    else:
        critic(x).sum().backward(create_graph=True)
        slope = x.grad
    before = sum(record.calls for record in fallbackguard.report())
    (slope * slope).sum().backward()
    assert sum(record.calls for record in fallbackguard.report()) > before


@pytest.mark.skipif(has_modes(), reason="torch 2 rescues the backward op by itself")
@pytest.mark.filterwarnings("ignore")
def test_the_cure_for_a_hooked_layer_s_step_names_the_op_that_the_program_calls():
    layer, x = nn.InstanceNorm2d(2).cuda(), torch.rand(2, 2, 4, 4).cuda().requires_grad_()
    layer.register_backward_hook(lambda *_: None)
    mock_cuda.refuse("batch_norm_backward")
    with pytest.raises(fallbackguard.FallbackError, match=r"force=\[.*'instance_norm'"), enabled():
        layer(x).sum().backward()
    with enabled(force=["instance_norm"]):
        layer(x).sum().backward()
