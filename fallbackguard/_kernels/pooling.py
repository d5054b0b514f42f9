"""Stand-ins for pooling and unpooling."""

import functools
import math
from typing import Any, List, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor

from .._compat.devices import CPU
from .._compat.modes import outside_inference_mode
from .._compat.tensors import is_subclass
from .registry import Plan, cached_table, gpu_substitute
from .windows import Setting, Window, like, widened


def _pooling_window(
    input: Tensor,
    kernel: Setting,
    stride: Setting,
    padding: Setting,
    dilation: Setting,
    ceil_mode: bool,
) -> Optional[Window]:
    """Return the window, or None for odd settings, such as padding over half the kernel."""
    window = Window.over(input, kernel, stride, padding, dilation, ceil_mode)
    if window is None or any(2 * pad > taps for pad, taps in zip(window.padding, window.kernel)):
        return None
    if window.dilation != (1, 1) and window.padding != (0, 0):
        return None  # A dilated window may meet nothing but padding.
    return window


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


@gpu_substitute("aten::avg_pool2d")
def average(
    input: Tensor,
    kernel_size: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Optional[int] = None,
) -> List[Plan]:
    """Plan average pooling as a sum over a strided view."""
    window = _pooling_window(input, kernel_size, stride, padding, 1, ceil_mode)
    if window is None or divisor_override == 0:
        return []

    def run() -> Tensor:
        sums = window.patches(window.pad(widened(input))).sum((4, 5))
        return like(_divided(sums, window, count_include_pad, divisor_override), input)

    return [run]


@gpu_substitute("aten::avg_pool2d_backward")
def average_backward(gradient: Tensor, input: Tensor, *settings: Any) -> List[Plan]:
    """Plan the gradient as one copy if no windows overlap, and otherwise tap by tap."""
    kernel, stride, padding, ceil_mode, counts_padding, override = settings
    window = _pooling_window(input, kernel, stride, padding, 1, ceil_mode)
    if window is None:
        return []

    def run() -> Tensor:
        shares = _divided(widened(gradient), window, counts_padding, override)
        total = shares.new_zeros((*input.shape[:2], *window.padded_size()))
        if all(step >= taps for step, taps in zip(window.stride, window.kernel)):
            window.patches(total).copy_(shares[..., None, None])
        else:
            for tap in window.taps(total):
                tap.add_(shares)
        return like(window.unpad(total), input)

    return [run]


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
) -> List[Plan]:
    """Plan max pooling, which with `with_places` also returns where each maximum lies."""
    window = _pooling_window(input, kernel_size, stride, padding, dilation, ceil_mode)
    if window is None:
        return []

    def run() -> Union[Tensor, Tuple[Tensor, Tensor]]:
        if not with_places and not input.requires_grad and hasattr(torch, "amax"):
            return like(window.patches(window.pad(input, -math.inf)).amax((4, 5)), input)
        places = _places_of_largest(input, window)
        values = like(input.flatten(2).gather(2, places.flatten(2)).view(places.shape), input)
        if with_places:
            return values, torch.empty_like(values, dtype=torch.long).copy_(places)
        return values

    return [run]


gpu_substitute("aten::max_pool2d")(functools.partial(_largest, False))
gpu_substitute("aten::max_pool2d_with_indices")(functools.partial(_largest, True))


@gpu_substitute("aten::max_pool2d_with_indices_backward")
def largest_backward(gradient: Tensor, input: Tensor, *settings: Any) -> List[Plan]:
    """Plan max pooling's gradient as a scatter to the places of the maxima."""
    *window_settings, places = settings
    if _pooling_window(input, *window_settings) is None:
        return []

    def run() -> Tensor:
        given = widened(gradient).flatten(2)
        total = given.new_zeros(input.shape).flatten(2)
        total.scatter_add_(2, places.flatten(2), given)
        return like(total.view(input.shape), input)

    return [run]


def _unpool(
    dims: int, input: Tensor, indices: Tensor, output_size: Sequence[int], *_: object, **__: object
) -> List[Plan]:
    """Plan unpooling over the last `dims` dimensions as a scatter into zeros."""
    if input.dim() - dims not in (1, 2) or len(output_size) != dims:
        return []
    if indices.shape != input.shape or indices.dtype != torch.long:
        return []
    if not input.numel() or is_subclass(input):
        return []

    def run() -> Tensor:
        out = input.new_zeros((*input.shape[:-dims], *output_size))
        out.flatten(-dims).scatter_(-1, indices.flatten(-dims), input.flatten(-dims))
        return out

    return [run]


gpu_substitute("aten::max_unpool2d")(functools.partial(_unpool, 2))
gpu_substitute("aten::max_unpool3d")(functools.partial(_unpool, 3))
