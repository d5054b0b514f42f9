"""When a GPU substitute takes a call, and what it gives."""

import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import enabled
from fallbackguard.testing import refuse

from ..support import RESIZE, assert_same, has_modes, image, needs_torch, resize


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


def test_layer_norm_backward_goes_to_the_cpu_if_all_its_kernels_are_refused(device):
    inputs = [image(device, grad=True), image(device, 5, grad=True)]

    def gradients():
        return torch.autograd.grad(F.layer_norm(inputs[0], (5,), inputs[1]).exp().sum(), inputs)

    healthy = gradients()
    with refuse("native_layer_norm_backward" if has_modes() else "layer_norm_backward"):
        with enabled(prefer="gpu"):
            assert_same(gradients(), healthy, 2e-4)
    # Old torch differentiates the forward op's substitute, which needs no kernel of layer norm's.
    route = "cpu" if has_modes() else "gpu"
    assert [record.route for record in fallbackguard.report()] == [route]


@pytest.mark.parametrize("dilation, has_hint", [(2, True), (1, False)])
def test_the_report_hints_at_a_gpu_substitute_only_if_it_accepts_the_call(
    device, dilation, has_hint
):
    with refuse("conv2d"), enabled():
        F.conv2d(image(device), image(device, 2, 3, 2, 2), dilation=dilation)
    assert [(r.route, r.unused_stand_in) for r in fallbackguard.report()] == [("cpu", has_hint)]


def test_nearest_grid_sample_ignores_a_neighbouring_nan(device):
    x = torch.tensor([[[[1.0, float("nan")], [float("inf"), 4]]]]).to(device)
    grid = torch.tensor([[[[-1.0, -1], [1, 1]]]]).to(device)
    with enabled(force=["grid_sample"], prefer="gpu"):
        assert F.grid_sample(x, grid, "nearest", align_corners=True).tolist() == [[[[1, 4]]]]


def test_the_second_derivative_of_grid_sample_matches_torch(device):
    x, grid = image(device, grad=True), image(device, 2, 3, 3, 2, grad=True)

    def run():
        out = F.grid_sample(x, grid, align_corners=False).pow(2).sum()
        (first,) = torch.autograd.grad(out, x, create_graph=True)
        return torch.autograd.grad(first.pow(2).sum() + x.sum(), x)

    try:
        healthy = run()
    except RuntimeError:
        with pytest.raises(RuntimeError, match="not implemented"):
            with enabled(force=["grid_sample"], prefer="gpu"):
                run()
    else:
        with enabled(force=["grid_sample"], prefer="gpu"):
            found = run()
        assert_same(found, healthy, 2e-4)


@needs_torch(torch, "compile")
def test_a_decomposition_substitutes_for_a_backward_op(device):
    x = image(device, grad=True)
    healthy = torch.autograd.grad(F.group_norm(x, 3).exp().sum(), x)
    with refuse("native_group_norm_backward"), enabled(prefer="gpu"):
        assert_same(torch.autograd.grad(F.group_norm(x, 3).exp().sum(), x), healthy, 2e-4)
    assert [record.route for record in fallbackguard.report()] == ["gpu"]


def test_the_cpu_takes_over_from_a_refused_gpu_substitute(device):
    x = image(device)
    healthy = resize(x)
    with refuse(RESIZE, "gather") as refused, enabled(prefer="gpu"):
        assert_same(resize(x), healthy)
        count = refused.count
        assert_same(resize(x), healthy)
        assert refused.count == count
    assert [(r.op, r.route, r.unused_stand_in) for r in fallbackguard.report()] == [
        (RESIZE, "cpu", False)
    ]


@pytest.mark.parametrize("prefer", ["cpu", "gpu"])
def test_resized_images_never_share_a_buffer(device, prefer):
    images = [image(device) for _ in range(3)]
    healthy = [resize(x) for x in images]
    with enabled(force=[RESIZE], prefer=prefer):
        assert_same([resize(x) for x in images], healthy)


def test_a_gpu_substitute_that_is_refused_too_is_tried_once(device):
    x = image(device)
    healthy = resize(x)
    with refuse(RESIZE), refuse("gather") as second, enabled(prefer="gpu"):
        assert_same([resize(x), resize(x)], [healthy] * 2)
    assert second.count == 1 and [record.route for record in fallbackguard.report()] == ["cpu"]
