"""Resizing on the CPU, against plain loops that follow CUDA's kernels."""

import itertools
import math

import numpy as np
import pytest
import torch

from fallbackguard._core.ops import op_for
from fallbackguard._cpu import round_trip

from ...support import assert_same, has_modes, needs_torch

NN = torch._C._nn
TAKES_SCALES = hasattr(torch.Tensor, "as_subclass")
needs_scales = pytest.mark.skipif(not TAKES_SCALES, reason="this torch's kernels take no scales")
# A size, and a scale or a new size. The last three have a place that is a whole number.
AXES = [(20, 1.01), (20, 2.01), (37, 0.7), (61, 1.3), (8, 4), (26, 224), (14, 46), (2, 41)]


def as_cuda_would(name, *args, **kwargs):
    fn = getattr(NN, name, None) or getattr(torch.ops.aten, name)
    return round_trip.compute(op_for(f"aten::{name}", fn), args, kwargs, torch.device("cuda", 0))


def nearest_matrices(old, new, scale, shift):
    """The (new, old) matrices that CUDA's forward and backward kernels apply along an axis."""
    forward, backward = torch.zeros(2, new, old)
    step = np.float32(1 / scale) if scale else np.float32(old) / np.float32(new)
    for pixel in range(new):
        forward[pixel, min(int(np.float32(pixel + shift) * step), old - 1)] = 1
    step = np.float32(scale) if scale else np.float32(new) / np.float32(old)
    for pixel in range(old):
        start, end = (math.ceil(np.float32(n * float(step) - shift)) for n in (pixel, pixel + 1))
        backward[start:end, pixel] = 1
    return forward, backward


def applied(matrices, x):
    out = x.detach().double()
    for dim, matrix in enumerate(matrices, 2):
        out = (out.transpose(dim, -1) @ matrix.double().t()).transpose(dim, -1)
    return out.to(x.dtype)


def whole_numbers(shape, dtype, is_channels_last):
    x = torch.randint(8, tuple(shape)).to(dtype)
    dims = range(2, x.dim())
    if is_channels_last:
        return x.permute(0, *dims, 1).contiguous().permute(0, -1, *[dim - 1 for dim in dims])
    return x


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("mode, shift", [("upsample_nearest", 0), ("_upsample_nearest_exact", 0.5)])
@pytest.mark.parametrize("old, target", AXES)
def test_nearest_resize_reads_the_pixels_that_cuda_reads(mode, shift, dims, old, target):
    name, has_scale = f"{mode}{dims}d", isinstance(target, float)
    if not hasattr(NN, name) or (has_scale and not TAKES_SCALES):
        pytest.skip("this torch has no such resize")
    before = [3] * (dims - 1) + [old]
    after = [6] * (dims - 1) + [int(old * target) if has_scale else target]
    scales = [2.0] * (dims - 1) + [target] if has_scale else []
    axes = zip(before, after, scales or [None] * dims)
    forward, backward = zip(*[nearest_matrices(*axis, shift) for axis in axes])
    if dims == 2 and old == after[-1]:
        forward = (forward[0], torch.eye(old))

    dtypes = [torch.float16, torch.float32, torch.float64] + [torch.uint8] * TAKES_SCALES
    for dtype, is_last in itertools.product(dtypes, [False, True]):
        x = whole_numbers([1, 4, *before], dtype, is_last)
        assert_same(as_cuda_would(name, x, after, *scales), applied(forward, x), 0)
        if dtype == torch.uint8:
            continue
        out = as_cuda_would(name, x.requires_grad_(), after, *scales)
        assert_same(out, applied(forward, x), 0)
        if dtype != torch.float16:
            assert out.stride() == getattr(NN, name)(x, after, *scales).stride()
        gradient = whole_numbers(out.shape, dtype, is_last)
        expected = applied([matrix.t() for matrix in backward], gradient)
        assert_same(torch.autograd.grad(out, x, gradient)[0], expected, 0)
        if has_modes():
            found = as_cuda_would(f"{name}_backward", gradient, after, x.shape, *scales)
            assert_same(found, expected, 0)


@needs_torch(torch, "amax")
def test_nearest_resize_finds_its_scales_in_every_signature():
    x, name = torch.rand(1, 1, 3, 20), "upsample_nearest2d"
    expected = applied([nearest_matrices(*axis, 0)[0] for axis in [(3, 6, 2), (20, 40, 2.01)]], x)
    out = torch.empty(0)
    as_cuda_would(name, x, [6, 40], 2.0, 2.01, out=out)
    found = [
        out,
        as_cuda_would(name, x, None, [2, 2.01]),
        as_cuda_would(name, input=x, output_size=None, scale_factors=[2, 2.01]),
        as_cuda_would(name, x, [6, 40], scales_w=2.01),
    ]
    assert_same(found, [expected] * len(found), 0)


@needs_torch(torch, "amax")
@pytest.mark.parametrize("recompute, scale", [(False, 2.01), (True, None), (None, None)])
def test_scripted_nearest_resize_uses_its_scale_only_when_told_to(recompute, scale):
    x, fn = torch.rand(1, 1, 20, 20), getattr(torch.ops.aten, "__interpolate")
    given = (x, None, 2.01, "nearest", None, recompute)
    found = round_trip.compute(op_for("aten::__interpolate", fn), given, {}, torch.device("cuda"))
    assert_same(found, applied([nearest_matrices(20, 40, scale, 0)[0]] * 2, x), 0)


@needs_scales
@pytest.mark.parametrize("name", ["nearest2d", "bilinear2d", "bicubic2d"])
def test_an_image_that_keeps_both_sizes_is_copied_whatever_the_scale(name):
    x, gradient = torch.rand(1, 2, 20, 20, requires_grad=True), torch.rand(1, 2, 20, 20)
    aligned = [] if name == "nearest2d" else [False]
    out = as_cuda_would(f"upsample_{name}", x, [20, 20], *aligned, 1.04, 1.04)
    assert_same([out, *torch.autograd.grad(out, x, gradient)], [x, gradient], 0)


@needs_scales
@pytest.mark.parametrize(
    "name, size, scales, message",
    [
        ("upsample_trilinear3d", [4, 8, 8], [1.1, 2, 2], "pass size="),
        ("_upsample_bilinear2d_aa", [4, 8], [1.1, 2], "pass size="),
        ("_upsample_bicubic2d_aa", [4, 4], [1.1, 1.1], "pass size="),
        ("_upsample_bilinear2d_aa", [9, 1], [], "one pixel wide"),
    ],
)
def test_a_resize_that_the_cpu_gets_wrong_is_an_error(name, size, scales, message):
    if not hasattr(NN, name):
        pytest.skip("this torch has no such resize")
    with pytest.raises(ValueError, match=message):
        as_cuda_would(name, torch.rand(1, 1, *[4] * len(size)), size, False, *scales)


@needs_scales
def test_aligned_corners_make_a_scale_harmless():
    given = (torch.rand(1, 1, 4, 4, 4), [4, 8, 8], True)
    found = as_cuda_would("upsample_trilinear3d", *given, 1.1, 2.0, 2.0)
    assert_same(found, NN.upsample_trilinear3d(*given))
