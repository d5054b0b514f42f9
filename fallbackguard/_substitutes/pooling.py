"""Pooling and unpooling: GPU substitutes, and CPU corrections for max pooling's empty windows.

A window meets no pixel if dilation steps over the image or, before torch 1.8, if `ceil_mode` starts
it past the image. Such a window has no gradient. The CPU's backward pass follows its index, to
another row or out of the tensor's memory.
"""

import functools
import math
from typing import Any, Optional, Sequence, Tuple, Union

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.devices import CPU
from .._compat.modes import outside_inference_mode
from .._compat.tensors import is_subclass
from .registry import Run, cached_table, cpu_correction, gpu_substitute
from .windows import Setting, Window, like, pair, widened


def _is_ordinary_window(
    input: Tensor,
    kernel_size: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> bool:
    """Whether the input and the settings are usual ones. Padding over half the kernel is not."""
    window = Window.over(input, kernel_size, stride, padding, dilation, ceil_mode)
    if window is None or any(2 * pad > taps for pad, taps in zip(window.padding, window.kernel)):
        return False
    # A dilated window may meet nothing but padding.
    return window.dilation == (1, 1) or window.padding == (0, 0)


def _starts(window: Window, axis: int) -> Tensor:
    """Return where each window starts along the axis. A start in the padding is negative."""
    places = torch.arange(window.after[axis], device=CPU)
    return places * window.stride[axis] - window.padding[axis]


@cached_table
def _divisors(window: Window, counts_padding: bool, device: torch.device) -> Union[float, Tensor]:
    """Return how many pixels each window averages, as one number if all have the same."""
    with outside_inference_mode():  # The cache outlives the call, and training may save a tensor.
        sides = []
        for axis in (0, 1):
            starts = _starts(window, axis)
            extra = window.padding[axis] if counts_padding else 0
            ends = (starts + window.kernel[axis]).clamp(max=window.before[axis] + extra)
            sides.append(ends - starts.clamp(min=-extra))
        areas = (sides[0].unsqueeze(1) * sides[1]).float()
        if areas.min() == areas.max():
            return areas.max().item()
        return areas.to(device)


def _divided(sums: Tensor, window: Window, counts_padding: bool, override: Optional[int]) -> Tensor:
    """Divide each window's sum by its number of pixels, or by `override`."""
    if override:
        return sums / override
    divisors = _divisors(window, bool(counts_padding), sums.device)
    if isinstance(divisors, Tensor):
        return sums / divisors.to(sums.dtype)
    return sums / divisors


def _accepts_average(
    input: Tensor,
    kernel_size: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Optional[int] = None,
) -> bool:
    if divisor_override == 0:
        return False
    return _is_ordinary_window(input, kernel_size, stride, padding, 1, ceil_mode)


@gpu_substitute("aten::avg_pool2d", accepts=_accepts_average)
def average(
    input: Tensor,
    kernel_size: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Optional[int] = None,
) -> Tensor:
    """Compute average pooling as a sum over a strided view."""
    window = Window.over(input, kernel_size, stride, padding, 1, ceil_mode)
    assert window is not None
    sums = window.patches(window.pad(widened(input))).sum((4, 5))
    return like(_divided(sums, window, count_include_pad, divisor_override), input)


def _accepts_average_backward(gradient: Tensor, input: Tensor, *settings: Any) -> bool:
    return _accepts_average(input, *settings)


@gpu_substitute("aten::avg_pool2d_backward", accepts=_accepts_average_backward)
def average_backward(gradient: Tensor, input: Tensor, *settings: Any) -> Tensor:
    """Compute the gradient as one copy if no windows overlap, and otherwise tap by tap."""
    kernel, stride, padding, ceil_mode, counts_padding, override = settings
    window = Window.over(input, kernel, stride, padding, 1, ceil_mode)
    assert window is not None
    shares = _divided(widened(gradient), window, counts_padding, override)
    total = shares.new_zeros((*input.shape[:2], *window.padded_size()))
    if all(step >= taps for step, taps in zip(window.stride, window.kernel)):
        window.patches(total).copy_(shares[..., None, None])
    else:
        for tap in window.taps(total):
            tap.add_(shares)
    return like(window.unpad(total), input)


def _places_of_largest(input: Tensor, window: Window) -> Tensor:
    """Return the flat place of each window's largest value.

    Like the kernel, this picks the first of a tie, and the last NaN.
    """
    height, width = window.before
    pixels = torch.arange(height * width, device=input.device).view(1, 1, height, width)
    values = window.taps(window.pad(widened(input.detach()), -math.inf))
    places = window.taps(window.pad(pixels, -1))
    best = next(values)
    found = next(places).expand_as(best)
    for value, place in zip(values, places):
        takes = (value > best) | (value != value) | (found < 0)
        best = torch.where(takes, value, best)
        found = torch.where(takes, place, found)
    return found


def _largest(
    with_places: bool,
    input: Tensor,
    kernel_size: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> Union[Tensor, Tuple[Tensor, Tensor]]:
    """Compute max pooling. With `with_places`, also return where each maximum lies."""
    window = Window.over(input, kernel_size, stride, padding, dilation, ceil_mode)
    assert window is not None
    if not with_places and not input.requires_grad and hasattr(torch, "amax"):
        return like(window.patches(window.pad(input, -math.inf)).amax((4, 5)), input)
    places = _places_of_largest(input, window)
    values = like(input.flatten(2).gather(2, places.flatten(2)).view(places.shape), input)
    if with_places:
        return values, torch.empty_like(values, dtype=torch.long).copy_(places)
    return values


for _name, _with_places in (("aten::max_pool2d", False), ("aten::max_pool2d_with_indices", True)):
    gpu_substitute(_name, accepts=_is_ordinary_window)(functools.partial(_largest, _with_places))


def _accepts_largest_backward(gradient: Tensor, input: Tensor, *settings: Any) -> bool:
    return _is_ordinary_window(input, *settings[:-1])


@gpu_substitute("aten::max_pool2d_with_indices_backward", accepts=_accepts_largest_backward)
def largest_backward(gradient: Tensor, input: Tensor, *settings: Any) -> Tensor:
    """Compute max pooling's gradient as a scatter to the places of the maxima."""
    places = settings[-1]
    given = widened(gradient).flatten(2)
    total = given.new_zeros(input.shape).flatten(2)
    total.scatter_add_(2, places.flatten(2), given)
    return like(total.view(input.shape), input)


def _accepts_unpool(
    dims: int, input: Tensor, indices: Tensor, output_size: Sequence[int], *_: object, **__: object
) -> bool:
    if input.dim() - dims not in (1, 2) or len(output_size) != dims:
        return False
    if indices.shape != input.shape or indices.dtype != torch.long:
        return False
    return input.numel() > 0 and not is_subclass(input)


@gpu_substitute("aten::max_unpool2d", accepts=functools.partial(_accepts_unpool, 2))
@gpu_substitute("aten::max_unpool3d", accepts=functools.partial(_accepts_unpool, 3))
def unpool(
    input: Tensor, indices: Tensor, output_size: Sequence[int], *_: object, **__: object
) -> Tensor:
    """Compute unpooling as a scatter into zeros."""
    dims = len(output_size)
    out = input.new_zeros((*input.shape[:-dims], *output_size))
    out.flatten(-dims).scatter_(-1, indices.flatten(-dims), input.flatten(-dims))
    return out


def _max_pool(dims: int, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return the maxima and their places, with no history."""
    pool = getattr(F, f"max_pool{dims}d_with_indices")
    return pool(widened(input.detach()), *args, **kwargs)


def _is_empty(dims: int, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return whether each window meets no pixel."""
    largest: Tensor = _max_pool(dims, torch.zeros_like(input), *args, **kwargs)[0]
    return largest != 0


def _max_pool_on_cpu(dims: int, run: Run[Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Give the maxima a history that leaves empty windows out."""
    result = run(input, *args, **kwargs)
    values = result if isinstance(result, Tensor) else result[0]
    if not values.requires_grad or not (widened(values.detach()) == -math.inf).any():
        return result
    is_empty = _is_empty(dims, input, *args, **kwargs)
    places = _max_pool(dims, input, *args, **kwargs)[1].masked_fill(is_empty, 0)
    picked = widened(input).flatten(-dims).gather(-1, places.flatten(-dims)).view(places.shape)
    safe = torch.empty_like(values).copy_(picked.masked_fill(is_empty, -math.inf))
    return safe if values is result else (safe, result[1])


def _max_pool_backward_on_cpu(
    dims: int, run: Run[Tensor], gradient: Tensor, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Send an empty window's gradient, as a zero, to the first pixel."""
    # Autograd gives six more arguments. A torch that shows us this op has no cause but dilation.
    if len(args) != 6 or max(pair(args[3])) == 1:
        return run(gradient, input, *args, **kwargs)
    *settings, places = args
    is_empty = _is_empty(dims, input, *settings)
    gradient, places = gradient.masked_fill(is_empty, 0), places.masked_fill(is_empty, 0)
    return run(gradient, input, *settings, places, **kwargs)


for _dims in (1, 2, 3):
    _name = f"aten::max_pool{_dims}d"
    cpu_correction(_name, f"{_name}_with_indices")(functools.partial(_max_pool_on_cpu, _dims))
    if _dims > 1:
        cpu_correction(f"{_name}_with_indices_backward")(
            functools.partial(_max_pool_backward_on_cpu, _dims)
        )
