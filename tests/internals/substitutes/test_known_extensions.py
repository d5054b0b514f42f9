"""The substitutes for pybind11 functions, against oracles that go one number at a time."""

import itertools
import math
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fallbackguard._substitutes import CPU_SUBSTITUTES, GPU_SUBSTITUTES, registry

from ...support import assert_same

seeds = st.integers(0, 10**6)
few = settings(max_examples=12)


def both_ways(device, qualified, *args):
    """Return the CPU substitute's answer, once the GPU substitute agrees in small pieces."""
    found = CPU_SUBSTITUTES[qualified](device, *args)
    there = [arg.to(device) if torch.is_tensor(arg) else arg for arg in args]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "CHUNK", 40)
        again = GPU_SUBSTITUTES[qualified].compute(*there)
    for one, other in zip(*[x if isinstance(x, list) else [x] for x in (found, again)]):
        assert one.is_contiguous() and other.is_contiguous() and other._base is None
        assert_same(
            *[
                each.cpu().clamp(max=1e30) if each.is_floating_point() else each.cpu()
                for each in (other, one)
            ]
        )
    return found


def single(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def squared(a, b=(0, 0, 0)):
    x, y, z = (single(p - q) for p, q in zip(a, b))
    return single(z * z + single(x * x + single(y * y)))


def cloud(seed, count):
    """Return two clouds. The second is a lattice, which has ties and points at the origin."""
    torch.manual_seed(seed)
    points = torch.rand(2, count, 3)
    return torch.stack([points[0], (points[1] * 3).floor() / 10])


def farthest(points, count):
    threads = min(512, 2 ** int(math.log2(len(points))))
    picks, nearest = [0], [1e10] * len(points)
    while len(picks) < count:
        best = [(-1, 0)] * threads
        for index, point in enumerate(points):
            if squared(point) > 1e-3:
                nearest[index] = min(nearest[index], squared(point, points[picks[-1]]))
                if nearest[index] > best[index % threads][0]:
                    best[index % threads] = (nearest[index], index)
        while len(best) > 1:
            best = [b if b[0] > a[0] else a for a, b in zip(best, best[len(best) // 2 :])]
        picks.append(best[0][1])
    return picks


@few
@given(seeds, st.sampled_from([1, 5, 37, 600]))
def test_furthest_point_sampling_matches_a_plain_loop(device, seed, count):
    points = cloud(seed, count)
    found = both_ways(device, "pointnet2_ops::furthest_point_sampling", points, 30)
    assert found.dtype == torch.int32
    assert found.tolist() == [farthest(each, 30) for each in points.tolist()]


@few
@given(seeds, st.sampled_from([1, 2, 40]), st.sampled_from([0.1, 0.2, 0.4]))
def test_ball_query_and_three_nn_match_plain_loops(device, seed, count, radius):
    points, queries = cloud(seed, count), cloud(seed + 1, 9)
    balls = both_ways(device, "pointnet2_ops::ball_query", queries, points, radius, 4)
    squares, nearest = both_ways(device, "pointnet2_ops::three_nn", queries, points)
    for image, query in itertools.product(range(2), range(9)):
        gaps = [squared(queries[image, query].tolist(), p) for p in points[image].tolist()]
        inside = [at for at, gap in enumerate(gaps) if gap < single(single(radius) ** 2)]
        assert balls[image, query].tolist() == (inside + (inside[:1] or [0]) * 4)[:4]
        best = (sorted(zip(gaps, range(count))) + [(math.inf, 0)] * 3)[:3]
        assert list(zip(squares[image, query].tolist(), nearest[image, query].tolist())) == best


@pytest.mark.parametrize("name", ["gather_points", "group_points", "three_interpolate"])
def test_pointnet2_gathers_and_their_gradients_match_indexing(device, name):
    features = torch.rand(2, 4, 6, requires_grad=True)
    index = torch.randint(6, (2, 5) if name == "gather_points" else (2, 5, 3), dtype=torch.int32)
    weights = [torch.rand(2, 5, 3)] if name == "three_interpolate" else []
    expected = torch.stack([each[:, at.long()] for each, at in zip(features, index)])
    expected = torch.einsum("bcnk,bnk->bcn", expected, *weights) if weights else expected
    gradient, name = torch.rand_like(expected), f"pointnet2_ops::{name}"
    assert_same(both_ways(device, name, features.detach(), index, *weights), expected)
    found = both_ways(device, f"{name}_grad", gradient, index, *weights, 6)
    assert_same(found, torch.autograd.grad(expected, features, gradient)[0])


def between_pixels(image, y, x):
    """`image` is (height, width, channels)."""
    total, (height, width) = image[0, 0] * 0 * (y + x), image.shape[:2]
    if -1 < y < height and -1 < x < width:
        top, left = math.floor(y.item()), math.floor(x.item())
        for row, tall in ((top, top + 1 - y), (top + 1, y - top)):
            for column, wide in ((left, left + 1 - x), (left + 1, x - left)):
                if 0 <= row < height and 0 <= column < width:
                    total = total + image[row, column] * tall * wide
    return total


def places(seed, *shape):
    """Return places, of which half lie exactly on a pixel or an edge."""
    torch.manual_seed(seed)
    values = torch.rand(*shape, dtype=torch.float64) * 4 - 2
    return torch.where(torch.rand(*shape) < 0.5, values.round(), values)


@settings(max_examples=4)
@given(seeds)
def test_deformable_attention_and_its_gradients_match_a_plain_loop(device, seed):
    locations = (places(seed, 2, 3, 2, 2, 2, 2) / 4 + 0.625).requires_grad_()
    value, weights = (
        torch.rand(*s).double().requires_grad_() for s in [(2, 14, 2, 3), (2, 3, 2, 2, 2)]
    )
    shapes, starts = torch.tensor([[3, 4], [1, 2]]), torch.tensor([0, 12])
    expected = torch.zeros(2, 3, 2, 3).double()
    for at in itertools.product(*map(range, weights.shape)):
        image, _, head, level, _ = at
        (height, width), (x, y) = shapes[level].tolist(), locations[at]
        pixels = value[image, starts[level] :, head][: height * width].view(height, width, 3)
        expected[at[:3]] += weights[at] * between_pixels(pixels, y * height - 0.5, x * width - 0.5)
    expected, gradient = expected.flatten(2), torch.rand(2, 3, 6).double()
    given = (value.detach(), shapes, starts, locations.detach(), weights.detach())
    name = "MultiScaleDeformableAttention::ms_deform_attn"
    assert_same(both_ways(device, f"{name}_forward", *given, 64), expected, 1e-12)
    gradients = torch.autograd.grad(expected, (value, locations, weights), gradient)
    assert_same(both_ways(device, f"{name}_backward", *given, gradient, 64), gradients, 1e-12)


def deformed(x, weight, bias, offset, mask, stride, padding, dilation, groups):
    out = bias.view(1, -1, 1, 1).repeat(len(x), 1, *mask.shape[2:])
    (tall, wide), each = weight.shape[2:], x.size(1) // groups
    for n, tap, row, column in itertools.product(*map(range, mask.shape)):
        group, i, j = tap // (tall * wide), tap // wide % tall, tap % wide
        y = row * stride[0] - padding[0] + i * dilation[0] + offset[n, 2 * tap, row, column]
        at = column * stride[1] - padding[1] + j * dilation[1] + offset[n, 2 * tap + 1, row, column]
        channels = slice(group * each, (group + 1) * each)
        read = between_pixels(x[n, channels].permute(1, 2, 0), y, at) * mask[n, tap, row, column]
        out[n, :, row, column] += weight[:, channels, i, j] @ read
    return out


@pytest.mark.parametrize(
    "stride, padding, dilation, groups, size",
    [((1, 2), (1, 1), (2, 1), 2, (4, 3)), ((2, 1), (0, 1), (1, 1), 1, (2, 5))],
)
def test_dcn_v2_and_its_gradients_match_a_plain_loop(
    device, stride, padding, dilation, groups, size
):
    shapes = [(2, 4, 4, 5), (3, 4, 2, 3), (3,), (2, 6 * groups, *size)]
    x, weight, bias, mask = (torch.rand(*shape).double() for shape in shapes)
    given = [x, weight, bias, places(0, 2, 12 * groups, *size), mask]
    layer, gradient = (2, 3, *stride, *padding, *dilation, groups), torch.rand(2, 3, *size).double()
    x, weight, bias, offset, mask = leaves = [each.clone().requires_grad_() for each in given]
    expected = deformed(*leaves, stride, padding, dilation, groups)
    assert_same(both_ways(device, "DCNv2::dcn_v2_forward", *given, *layer), expected, 1e-12)
    # The kernel for the input's gradient is given the rows' padding twice.
    shifted = deformed(*leaves, stride, padding[:1] * 2, dilation, groups)
    gradients = torch.autograd.grad(shifted, x, gradient)
    gradients += torch.autograd.grad(expected, (offset, mask, weight, bias), gradient)
    assert_same(
        both_ways(device, "DCNv2::dcn_v2_backward", *given, gradient, *layer), gradients, 1e-12
    )


def test_an_extension_is_recognised_only_by_all_of_its_functions():
    docs = {
        name: "(" + "arg0: T, " * n
        for name, n in registry.KNOWN_EXTENSIONS["pointnet2_ops"].items()
    }
    assert len(docs) == 9 and registry.recognise(docs) == "pointnet2_ops"
    assert registry.recognise(dict(docs, cylinder_query="")) is None
    assert registry.recognise(dict(docs, ball_query="(arg0: T)")) is None
