"""The casts that a rerun makes for autocast, against torch's own on fake CUDA tensors."""

import pytest
import torch
import torch.nn.functional as F

from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from ..support import assert_same, fallen, needs_fake_cuda, on_fake_cuda, resize

pytestmark = needs_fake_cuda
CALLS = {
    "narrows": lambda a, b: a @ b,
    "convolution": lambda a, b: F.conv1d(a[None], b[:, :, None]),
    "widens": lambda a, b: a.softmax(0),
    "sums": lambda a, b: a.sum(),
    "takes the widest": lambda a, b: torch.addcmul(a, b, b),
    "has no rule": lambda a, b: a.relu() + b,
    "ends in a rule": lambda a, b: F.cross_entropy(a, b.argmax(1)),
    "resize": lambda a, b: resize(a[None, None]),
}


@pytest.fixture(params=[torch.float16, getattr(torch, "bfloat16", None)], ids=str)
def narrow(request):
    """`torch.autocast` itself does nothing where there is no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", request.param)
    torch.set_autocast_enabled("cuda", True)
    yield request.param
    torch.set_autocast_enabled("cuda", False)
    torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize("inputs", ["wide", "narrow", "mixed", "double"])
@pytest.mark.parametrize("name", CALLS)
def test_a_function_s_rerun_answers_in_autocast_s_dtype(device, narrow, name, inputs):
    first, second = {
        "wide": (torch.float32,) * 2,
        "narrow": (narrow,) * 2,
        "mixed": (narrow, torch.float32),
        "double": (torch.float64,) * 2,
    }[inputs]
    a, b = torch.rand(4, 4).to(first), torch.rand(4, 4).to(second)
    result = guard(CALLS[name], force=True)(a.to(device), b.to(device))
    assert result.dtype == on_fake_cuda(CALLS[name], a, b).dtype
    assert_same(result.cpu().double(), CALLS[name](a.double(), b.double()), 3e-2)


def test_a_gpu_substitute_is_given_autocast_s_casts(device, narrow):
    x, weight = torch.rand(1, 2, 6, 6), torch.rand(3, 2, 2, 2)
    with enabled(force=["conv2d"], prefer="gpu"):
        result = F.conv2d(x.to(device), weight.to(device), dilation=2)
    assert result.dtype == on_fake_cuda(F.conv2d, x, weight, dilation=2).dtype == narrow


def test_in_a_scope_autocast_itself_decides(device, narrow):
    """It passes the simulated device by, so there the healthy answer is in float32."""
    x = torch.rand(3, 3).to(device)
    healthy = x @ x
    with refuse("matmul"), enabled():
        assert_same(x @ x, healthy, 2e-2)
    assert fallen() == {"matmul"}


def test_a_dtype_that_cannot_be_known_is_an_error(device, narrow):
    with pytest.raises(FallbackError, match="autocast off"), enabled(force=["pinverse"]):
        torch.eye(2).to(device).pinverse()
