"""The launch watch beside old torch's own CUDA code."""

import mock_cuda
import pytest
import torch

import fallbackguard

from ..cuda import toy


@pytest.fixture(autouse=True)
def refused():
    mock_cuda.refuse("add_kernel")
    yield
    mock_cuda.refuse("")


def test_an_extension_that_exits_gives_an_error_that_names_its_kernel(tmp_path):
    with fallbackguard.enabled():
        extension = toy.load(toy.module(), tmp_path)
        mock_cuda.launches()
        with pytest.raises(fallbackguard.FallbackError, match="add_kernel with 1024 .*toy.so"):
            toy.value_after(extension.exits)
        assert len(mock_cuda.launches()) == 1
        assert torch.ones(2).cuda().cpu().tolist() == [1, 1]


def test_a_known_one_gets_its_twins_in_both_passes(tmp_path):
    points = toy.load(toy.module(), tmp_path, "toy_points")
    index = torch.tensor([[2, 2]], dtype=torch.int32).cuda()

    class Gather(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: points.gather_points(x, index))
        backward = staticmethod(lambda ctx, gradient: points.gather_points_grad(gradient, index, 3))

    x = torch.tensor([[[4.0, 5.0, 6.0]]]).cuda().requires_grad_()
    with fallbackguard.enabled():
        out = Gather.apply(x)
        (gradient,) = torch.autograd.grad(out, x, torch.ones(1, 1, 2).cuda())
    assert out.is_cuda and out.cpu().tolist() == [[[6, 6]]]
    assert gradient.cpu().tolist() == [[[0, 0, 2]]]


def test_a_fork_does_not_get_them(tmp_path):
    points = toy.load(toy.module(), tmp_path, "toy_points")
    points.answers["gather_points"] = lambda x, index: x.cpu()[:, :, : index.size(1)].cuda()
    x, index = torch.rand(1, 2, 600).cuda(), torch.tensor([[2, 2]], dtype=torch.int32).cuda()
    try:
        with pytest.raises(fallbackguard.FallbackError, match="may be a fork"):
            fallbackguard.enabled()(lambda: points.gather_points(x, index))()
    finally:
        points.answers.clear()
