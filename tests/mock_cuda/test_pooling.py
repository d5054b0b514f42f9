"""Max pooling's empty windows, whose gradient the CPU's kernel writes out of bounds."""

import itertools

import mock_cuda
import pytest
import torch
import torch.nn.functional as F

from fallbackguard import enabled, report
from fallbackguard._compat.tensors import KEEPS_WINDOW_PAST_THE_END

PAST_THE_END = dict(kernel_size=1, stride=2, padding=0, dilation=1, ceil_mode=True)
OVER_THE_IMAGE = dict(kernel_size=2, stride=1, padding=1, dilation=3, ceil_mode=False)


def gradient_of(x, gradient, kernel_size, stride, padding, dilation, ceil_mode):
    """Each window's gradient goes to its largest pixel, if it meets any."""
    total = torch.zeros_like(x)
    for window in itertools.product(*map(range, gradient.shape[2:])):
        axes = [
            [at for at in range(start, start + kernel_size * dilation, dilation) if 0 <= at < size]
            for start, size in zip([place * stride - padding for place in window], x.shape[2:])
        ]
        pixels = [(0, 0, *pixel) for pixel in itertools.product(*axes)]
        if pixels:
            total[max(pixels, key=lambda pixel: x[pixel])] += gradient[(0, 0, *window)]
    return total


@pytest.mark.parametrize("with_indices", [False, True])
@pytest.mark.parametrize(
    "sides, settings",
    [(sides, PAST_THE_END) for sides in [(6,), (4, 6), (4, 2, 6)]]
    + [(sides, OVER_THE_IMAGE) for sides in [(2,), (5, 2), (2, 5), (3, 2, 4)]],
    ids=str,
)
def test_an_empty_window_gives_no_gradient(sides, settings, with_indices):
    x = torch.rand(1, 1, *sides)
    x.view(-1)[0] = -float("inf")
    name = f"max_pool{len(sides)}d"
    on_gpu = x.cuda().requires_grad_()
    with enabled(force=[name, f"{name}_with_indices"]):
        result = getattr(F, name)(on_gpu, return_indices=with_indices, **settings)
        values = result[0] if with_indices else result
        gradient = torch.rand(values.shape)
        values.backward(gradient.cuda())
    assert torch.equal(values.cpu(), getattr(F, name)(x, **settings))
    assert torch.allclose(on_gpu.grad.cpu(), gradient_of(x, gradient, **settings))
    assert [record.route for record in report()] == ["cpu"]


def test_we_know_whether_this_torch_keeps_a_window_past_the_end():
    count = F.max_pool1d(torch.zeros(1, 1, 2), **PAST_THE_END).numel()
    assert count == 1 + KEEPS_WINDOW_PAST_THE_END


def test_a_refused_backward_pass_leaves_empty_windows_out():
    x = torch.rand(1, 1, 5, 2)
    on_gpu, gradient = x.cuda().requires_grad_(), torch.rand(1, 1, 4, 1)
    mock_cuda.refuse("MaxPoolBackward|max_pool_backward")
    try:
        with enabled():
            F.max_pool2d(on_gpu, **OVER_THE_IMAGE).backward(gradient.cuda())
    finally:
        mock_cuda.refuse("")
    assert torch.equal(on_gpu.grad.cpu(), torch.zeros_like(x))
    assert [record.route for record in report()] == ["cpu"]
