"""Substitutes for `grid_sample` on images, bilinear and nearest."""

from typing import Any, Optional, Tuple, Union

import torch
from torch import Tensor

from .._compat.cpython import native
from .._compat.devices import CPU
from .bilinear import Samples
from .registry import cpu_substitute, gpu_substitute, pieces
from .windows import is_ordinary, widened

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2
_grid_sampler = native(torch.grid_sampler)
Slope = Union[float, Tensor]  # The derivative of a place in pixels by the grid's coordinate.
# In torch 1.4 a place just on the border still has a gradient.
_BORDER_IS_FLAT = hasattr(Tensor, "as_subclass")


def _pixel_places(places: Tensor, size: int, padding: int, aligned: bool) -> Tuple[Tensor, Slope]:
    """Turn coordinates from -1 to 1 into places in pixels, and return their derivative too."""
    if aligned:
        low = 0.0
        span = size - 1
        places = (places + 1) / 2 * span
    else:
        low = -0.5
        span = size
        places = ((places + 1) * span - 1) / 2
    slope: Slope = span / 2
    if padding == _REFLECTION and span > 0:
        gap = (places - low).abs()
        is_flipped = (gap / span).floor().fmod(2)
        rest = gap.fmod(span)
        slope = slope * (1 - 2 * is_flipped) * (1 - 2 * (places < low).to(places.dtype))
        places = torch.where(is_flipped == 0, rest, span - rest) + low
    if padding != _ZEROS:
        slope = slope * ((places > 0) & (places < size - 1)).to(places.dtype)
        places = places.masked_fill(places != places, 0).clamp(0, size - 1)
    return places, slope


def _samples(
    input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool
) -> Tuple[Samples, Tuple[Slope, Slope]]:
    """Return the samples of a grid of (images, places, 2), and their derivatives by x and y."""
    x, y = widened(grid.detach()).unbind(2)
    x, by_x = _pixel_places(x, input.size(3), padding, aligned)
    y, by_y = _pixel_places(y, input.size(2), padding, aligned)
    if mode == _NEAREST:
        x, y = x.round(), y.round()
    samples = Samples(y, x, input.size(2), input.size(3), has_edge_slope=True)
    if mode == _NEAREST:
        samples.keep_one_corner()
    return samples, (by_x, by_y)


def _gradients(
    gradient: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool
) -> Tuple[Tensor, Tensor]:
    """Return the gradients of the input and of the grid."""
    image, given = (widened(each).flatten(2).transpose(1, 2) for each in (input, gradient))
    to_image = image.new_zeros(image.shape)
    to_grid = image.new_zeros(grid.shape).flatten(1, 2)
    for some in pieces(given.size(1), len(input) * input.size(1)):
        samples, scales = _samples(input, grid.flatten(1, 2)[:, some], mode, padding, aligned)
        samples.spread(given[:, some], to_image)
        if mode == _NEAREST:
            continue
        _, by_y, by_x = samples.slopes(image, given[:, some])
        to_grid[:, some] = torch.stack([by_x * scales[0], by_y * scales[1]], 2)
    to_input = to_image.transpose(1, 2).contiguous().view(input.shape)
    return to_input.to(input.dtype), to_grid.view(grid.shape).to(grid.dtype)


def _gradients_with_a_graph(
    gradient: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool
) -> Tuple[Tensor, Tensor]:
    """Return both gradients from the CPU's own kernel, so that torch can differentiate them."""
    hosts = []
    for tensor in (input, grid):
        if not tensor.requires_grad:
            tensor = tensor.detach().requires_grad_()
        hosts.append(widened(tensor.to(CPU)).clone())
    out = _grid_sampler(hosts[0], hosts[1], mode, padding, aligned)
    to_input, to_grid = torch.autograd.grad(out, hosts, gradient.to(out), create_graph=True)
    return to_input.to(input), to_grid.to(input)


class _Sampled(torch.autograd.Function):
    """`grid_sample` as one node of the graph, which saves only the input and the grid."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool
    ) -> Tensor:
        ctx.save_for_backward(input, grid)
        ctx.settings = (mode, padding, aligned)
        image = widened(input).flatten(2).transpose(1, 2)
        out = input.new_empty((*input.shape[:2], *grid.shape[1:3]))
        for some in pieces(grid.size(1) * grid.size(2), len(input) * input.size(1)):
            samples, _ = _samples(input, grid.flatten(1, 2)[:, some], mode, padding, aligned)
            out.flatten(2)[:, :, some] = samples.read(image).transpose(1, 2)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tuple[Optional[Tensor], ...]:
        find = _gradients_with_a_graph if torch.is_grad_enabled() else _gradients
        return (*find(gradient, *ctx.saved_tensors, *ctx.settings), None, None, None)


def _accepts(input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> bool:
    """Whether the GPU substitutes give what this torch's kernel would for such a call."""
    fits = is_ordinary(input) and is_ordinary(grid) and grid.shape[::3] == (len(input), 2)
    is_known = padding == _ZEROS or _BORDER_IS_FLAT or not grid.requires_grad
    return fits and is_known and grid.dtype == input.dtype and mode in (_BILINEAR, _NEAREST)


@gpu_substitute("aten::grid_sampler", "aten::grid_sampler_2d", accepts=_accepts)
def sample(input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    """Read the input at the grid's places."""
    out: Tensor = _Sampled.apply(input, grid, mode, padding, aligned)
    return out


def _accepts_backward(gradient: Tensor, input: Tensor, grid: Tensor, *settings: Any) -> bool:
    return _accepts(input, grid, *settings[:3])


@gpu_substitute("aten::grid_sampler_2d_backward", accepts=_accepts_backward)
def backward(
    gradient: Tensor, input: Tensor, grid: Tensor, *settings: Any
) -> Tuple[Tensor, Tensor]:
    """Compute both gradients, whichever of them autograd has asked for."""
    return _gradients(gradient, input, grid, *settings[:3])


def _accepts_cudnn_backward(input: Tensor, grid: Tensor, gradient: Tensor) -> bool:
    return _accepts(input, grid, _BILINEAR, _ZEROS, True)


@gpu_substitute("aten::cudnn_grid_sampler_backward", accepts=_accepts_cudnn_backward)
def cudnn_backward(input: Tensor, grid: Tensor, gradient: Tensor) -> Tuple[Tensor, Tensor]:
    """Compute the gradients of cuDNN's sampler, which is bilinear, zero-padded and aligned."""
    return _gradients(gradient, input, grid, _BILINEAR, _ZEROS, True)


@cpu_substitute("aten::cudnn_grid_sampler_backward")
def cudnn_backward_on_cpu(
    device: torch.device, input: Tensor, grid: Tensor, gradient: Tensor
) -> Tuple[Tensor, ...]:
    """Compute the gradients of cuDNN's sampler, which has no CPU kernel, with torch's own."""
    given = [widened(each) for each in (gradient, input, grid)]
    found = torch.ops.aten.grid_sampler_2d_backward(*given, _BILINEAR, _ZEROS, True, [True, True])
    return tuple(each.to(input.dtype) for each in found)
