import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import fallbackguard
from fallbackguard import enabled
from fallbackguard._kernels import resize as resize_route
from fallbackguard._kernels import unfold as unfold_route
from fallbackguard.testing import refuse

from ..support import RESIZE, assert_same, image, needs_torch, resize

sides, steps = st.integers(1, 9), st.tuples(st.integers(1, 3), st.integers(1, 3))
chunks = st.sampled_from([2**22, 150, 1])


def check(op, fn, inputs, route, chunk):
    def run():
        out = fn(*inputs)
        return [out, *torch.autograd.grad(out.pow(2).sum(), inputs)]

    healthy, before = run(), route.CHUNK
    fallbackguard.reset()
    route.CHUNK = chunk
    try:
        with enabled(force=[op], prefer="gpu"):
            result = run()
    finally:
        route.CHUNK = before
    assert_same(result, healthy, 2e-4)
    assert result[0].is_contiguous() == healthy[0].is_contiguous()
    assert [(r.route, r.bytes_moved) for r in fallbackguard.report()] == [("gpu", 0)]


@given(
    sides,
    sides,
    st.tuples(sides, sides) | st.sampled_from([1.0, 1.3, 2.0, 2.5]),
    st.booleans(),
    chunks,
)
def test_resize(device, height, width, target, align, chunk):
    how = {"size": target} if isinstance(target, tuple) else {"scale_factor": target}

    if target == 1.3 and device.type != "cuda":
        assume(min(height, width) > 3)  # See the next test.

    def fn(x):
        return F.interpolate(x, mode="bilinear", align_corners=align, **how)

    check(RESIZE, fn, [image(device, 2, 3, height, width, grad=True)], resize_route, chunk)


@needs_torch(torch, "amax")
@pytest.mark.parametrize("prefer", ["cpu", "gpu"])
def test_a_scale_that_leaves_one_size_unchanged_resamples_as_on_cuda(device, prefer):
    def fn(mode):
        rows = torch.tensor([[0.0], [13.0]]).repeat(1, 1, 1, 8).to(device)
        return F.interpolate(rows, scale_factor=1.3, mode=mode)[0, 0, :, 0]

    expected = torch.tensor([0, 13 * (1.5 / 1.3 - 0.5)]).to(device)
    if device.type == "cuda":
        assert_same(fn("bilinear"), expected)
    with enabled(force=["interpolate"], prefer=prefer):
        assert_same(fn("bilinear"), expected)
        if device.type == "cuda":
            with pytest.raises(fallbackguard.FallbackError, match="pass size="):
                fn("nearest")


@given(steps, steps, steps, st.tuples(st.integers(0, 2), st.integers(0, 2)))
def test_unfold(device, kernel, dilation, stride, padding):
    def fn(x):
        return F.unfold(x, kernel, dilation, padding, stride)

    check("im2col", fn, [image(device, 2, 3, 8, 9, grad=True)], unfold_route, 2**22)


@given(
    steps,
    steps.filter(lambda d: d != (1, 1)),
    steps,
    st.sampled_from([1, 2, 4]),
    st.booleans(),
    chunks,
)
def test_dilated_convolution(device, kernel, dilation, stride, groups, bias, chunk):
    def fn(x, weight, bias=None):
        return F.conv2d(x, weight, bias, stride, (1, 2), dilation, groups)

    shapes = [(2, 4, 8, 9), (8, 4 // groups, *kernel), (8,)][: 2 + bias]
    check("conv2d", fn, [image(device, *shape, grad=True) for shape in shapes], unfold_route, chunk)


def test_the_cpu_takes_over_from_a_refused_stand_in(device):
    x = image(device)
    healthy = resize(x)
    with refuse(RESIZE, "addcmul") as refused, enabled(prefer="gpu"):
        assert_same(resize(x), healthy)
        count = refused.count
        assert_same(resize(x), healthy)
        assert refused.count == count
    assert [(r.op, r.route, r.unused_stand_in) for r in fallbackguard.report()] == [
        (RESIZE, "cpu", False)
    ]


@pytest.mark.parametrize("prefer", ["cpu", "gpu"])
def test_results_never_share_a_buffer(device, prefer):
    images = [image(device) for _ in range(3)]
    healthy = [resize(x) for x in images]
    with enabled(force=[RESIZE], prefer=prefer):
        assert_same([resize(x) for x in images], healthy)
