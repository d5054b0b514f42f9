"""Stand-ins for `grid_sample` on images, bilinear and nearest."""

import functools
from typing import Any, List, Tuple

import torch
from torch import Tensor

from .._compat.cpython import native
from .._compat.devices import CPU
from .bilinear import Samples
from .registry import STAND_INS, TWINS, Plan, pieces
from .windows import is_ordinary, widened

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2
_grid_sampler = native(torch.grid_sampler)
# In torch 1.4 a place just on the border still has a gradient.
_BORDER_IS_FLAT = hasattr(Tensor, "as_subclass")


def _pixel_places(places: Tensor, size: int, padding: int, aligned: bool) -> Tuple[Tensor, Any]:
    """From -1 to 1 into pixels, and the derivative of that."""
    slope: Any = (size - aligned) / 2
    places = (places + 1) / 2 * (size - 1) if aligned else ((places + 1) * size - 1) / 2
    if padding == _REFLECTION and size > aligned:
        low, span = (0.0, size - 1) if aligned else (-0.5, size)
        gap = (places - low).abs()
        is_flipped, rest = (gap / span).floor().fmod(2), gap.fmod(span)
        slope = slope * (1 - 2 * is_flipped) * (1 - 2 * (places < low).to(places.dtype))
        places = torch.where(is_flipped == 0, rest, span - rest) + low
    if padding != _ZEROS:
        slope = slope * ((places > 0) & (places < size - 1)).to(places.dtype)
        places = places.masked_fill(places != places, 0).clamp(0, size - 1)
    return places, slope


def _samples(input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Any:
    """For a grid of (images, places, 2), its samples and their derivatives by x and y."""
    sides = zip(widened(grid.detach()).unbind(2), (input.size(3), input.size(2)))
    (x, by_x), (y, by_y) = (_pixel_places(*side, padding, aligned) for side in sides)
    x, y = (x.round(), y.round()) if mode == _NEAREST else (x, y)
    samples = Samples(y, x, input.size(2), input.size(3), has_edge_slope=True)
    if mode == _NEAREST:
        samples.keep_one_corner()
    return samples, (by_x, by_y)


def _gradients(gradient: Tensor, input: Tensor, grid: Tensor, *settings: Any) -> Tuple[Tensor, ...]:
    image, given = (widened(each).flatten(2).transpose(1, 2) for each in (input, gradient))
    to_image, to_grid = image.new_zeros(image.shape), image.new_zeros(grid.shape).flatten(1, 2)
    for some in pieces(given.size(1), len(input) * input.size(1)):
        samples, scales = _samples(input, grid.flatten(1, 2)[:, some], *settings)
        samples.spread(given[:, some], to_image)
        if settings[0] == _NEAREST:
            continue
        _, by_y, by_x = samples.slopes(image, given[:, some])
        to_grid[:, some] = torch.stack([by_x * scales[0], by_y * scales[1]], 2)
    to_input = to_image.transpose(1, 2).contiguous().view(input.shape)
    return to_input.to(input.dtype), to_grid.view(grid.shape).to(grid.dtype)


def _gradients_with_a_graph(gradient: Tensor, input: Tensor, grid: Tensor, *settings: Any) -> Any:
    """For a second derivative, which is left to the CPU's own kernel."""
    hosts = [
        each if each.requires_grad else each.detach().requires_grad_() for each in (input, grid)
    ]
    hosts = [widened(each.to(CPU)).clone() for each in hosts]
    out = _grid_sampler(hosts[0], hosts[1], *settings)
    found = torch.autograd.grad(out, hosts, gradient.to(out), create_graph=True)
    return [each.to(input) for each in found]


class _Sampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, grid: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(input, grid)
        ctx.settings = settings
        image, out = (
            widened(input).flatten(2).transpose(1, 2),
            input.new_empty((*input.shape[:2], *grid.shape[1:3])),
        )
        for some in pieces(grid.size(1) * grid.size(2), len(input) * input.size(1)):
            samples, _ = _samples(input, grid.flatten(1, 2)[:, some], *settings)
            out.flatten(2)[:, :, some] = samples.read(image).transpose(1, 2)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        find = _gradients_with_a_graph if torch.is_grad_enabled() else _gradients
        return (*find(gradient, *ctx.saved_tensors, *ctx.settings), None, None, None)


def _serves(input: Tensor, grid: Tensor, mode: int, padding: int) -> bool:
    fits = is_ordinary(input) and is_ordinary(grid) and grid.shape[::3] == (len(input), 2)
    is_known = padding == _ZEROS or _BORDER_IS_FLAT or not grid.requires_grad
    return fits and is_known and grid.dtype == input.dtype and mode in (_BILINEAR, _NEAREST)


@STAND_INS.of("aten::grid_sampler", "aten::grid_sampler_2d")
def sample(input: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> List[Plan]:
    run = functools.partial(_Sampled.apply, input, grid, mode, padding, aligned)
    return [run] if _serves(input, grid, mode, padding) else []


@STAND_INS.of("aten::grid_sampler_2d_backward")
def backward(gradient: Tensor, input: Tensor, grid: Tensor, *settings: Any) -> List[Plan]:
    run = functools.partial(_gradients, gradient, input, grid, *settings[:3])
    return [run] if _serves(input, grid, *settings[:2]) else []


@STAND_INS.of("aten::cudnn_grid_sampler_backward")
def cudnn_backward(input: Tensor, grid: Tensor, gradient: Tensor) -> List[Plan]:
    return backward(gradient, input, grid, _BILINEAR, _ZEROS, True)


@TWINS.of("aten::cudnn_grid_sampler_backward")
def cudnn_backward_on_cpu(
    device: torch.device, input: Tensor, grid: Tensor, gradient: Tensor
) -> Any:
    given = [widened(each) for each in (gradient, input, grid)]
    found = torch.ops.aten.grid_sampler_2d_backward(*given, _BILINEAR, _ZEROS, True, [True, True])
    return tuple(each.to(input.dtype) for each in found)
