"""Stand-ins for pooling and unpooling."""

import functools
import math
from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor

from .._compat.devices import CPU
from .._compat.modes import outside_inference_mode
from .._compat.tensors import is_subclass
from .registry import STAND_INS, Plan
from .windows import Window, like, widened


def _pooling_window(input: Tensor, *settings: Any) -> Optional[Window]:
    window = Window.over(input, *settings)
    fits = window and all(2 * pad <= taps for pad, taps in zip(window.padding, window.kernel))
    return window if fits else None


def _starts(window: Window, axis: int) -> Tensor:
    places = torch.arange(window.after[axis], device=CPU)
    return places * window.stride[axis] - window.padding[axis]


@functools.lru_cache(maxsize=64)
def _divisors(window: Window, counts_padding: bool, device: torch.device) -> Any:
    """A number if every window has the same."""
    with outside_inference_mode():  # These outlive the call, and training may save them.
        sides = []
        for axis in (0, 1):
            starts, extra = _starts(window, axis), window.padding[axis] * counts_padding
            ends = (starts + window.kernel[axis]).clamp(max=window.before[axis] + extra)
            sides.append(ends - starts.clamp(min=-extra))
        areas = (sides[0].unsqueeze(1) * sides[1]).float()
        return areas.max().item() if areas.min() == areas.max() else areas.to(device)


def _divided(sums: Tensor, window: Window, counts_padding: bool, override: Optional[int]) -> Tensor:
    divisors = override or _divisors(window, bool(counts_padding), sums.device)
    return sums / (divisors.to(sums.dtype) if isinstance(divisors, Tensor) else divisors)


@STAND_INS.of("aten::avg_pool2d")
def average(
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Optional[int] = None,
) -> List[Plan]:
    window: Any = _pooling_window(input, kernel_size, stride, padding, 1, ceil_mode)

    def run() -> Tensor:
        sums = window.patches(window.pad(widened(input))).sum((4, 5))
        return like(_divided(sums, window, count_include_pad, divisor_override), input)

    return [run] if window and divisor_override != 0 else []


@STAND_INS.of("aten::avg_pool2d_backward")
def average_backward(gradient: Tensor, input: Tensor, *settings: Any) -> List[Plan]:
    kernel, stride, padding, ceil_mode, counts_padding, override = settings
    window: Any = _pooling_window(input, kernel, stride, padding, 1, ceil_mode)

    def run() -> Tensor:
        shares = _divided(widened(gradient), window, counts_padding, override)
        total = shares.new_zeros((*input.shape[:2], *window.padded_size()))
        if all(step >= taps for step, taps in zip(window.stride, window.kernel)):
            window.patches(total).copy_(shares[..., None, None])
        else:
            for tap in window.taps(total):
                tap.add_(shares)
        return like(window.unpad(total), input)

    return [run] if window else []


def _places_of_largest(input: Tensor, window: Window) -> Tensor:
    """As the kernel picks: the first of a tie, and the last NaN."""
    height, width = window.before
    pixels = torch.arange(height * width, device=input.device).view(1, 1, height, width)
    best: Any = None
    values = window.taps(window.pad(widened(input.detach()), -math.inf))
    for value, place in zip(values, window.taps(window.pad(pixels, -1))):
        if best is None:
            best, found = value, place.expand_as(value)
        else:
            takes = (value > best) | (value != value) | (found < 0)
            best, found = torch.where(takes, value, best), torch.where(takes, place, found)
    return found


def _largest(
    with_places: bool,
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> List[Plan]:
    window: Any = _pooling_window(input, kernel_size, stride, padding, dilation, ceil_mode)

    def run() -> Any:
        if not with_places and not input.requires_grad and hasattr(torch, "amax"):
            return like(window.patches(window.pad(input, -math.inf)).amax((4, 5)), input)
        places = _places_of_largest(input, window)
        values = like(input.flatten(2).gather(2, places.flatten(2)).view(places.shape), input)
        return (
            (values, torch.empty_like(values, dtype=torch.long).copy_(places))
            if with_places
            else values
        )

    # A dilated window may meet nothing but padding.
    return [run] if window and (window.dilation == (1, 1) or window.padding == (0, 0)) else []


STAND_INS.of("aten::max_pool2d")(functools.partial(_largest, False))
STAND_INS.of("aten::max_pool2d_with_indices")(functools.partial(_largest, True))


@STAND_INS.of("aten::max_pool2d_with_indices_backward")
def largest_backward(gradient: Tensor, input: Tensor, *settings: Any) -> List[Plan]:
    def run() -> Tensor:
        given = widened(gradient).flatten(2)
        total = (
            given.new_zeros(input.shape).flatten(2).scatter_add_(2, settings[-1].flatten(2), given)
        )
        return like(total.view(input.shape), input)

    return [run] if _pooling_window(input, *settings[:-1]) else []


def _unpool(
    dims: int, input: Tensor, indices: Tensor, output_size: Any, *_: Any, **__: Any
) -> List[Plan]:
    shape: Tuple[int, ...] = (*input.shape[:-dims], *output_size)

    def run() -> Tensor:
        values, places, out = input.flatten(-dims), indices.flatten(-dims), input.new_zeros(shape)
        out.flatten(-dims).scatter_(-1, places, values)
        return out

    fits = (
        input.dim() - dims in (1, 2) and len(output_size) == dims and indices.shape == input.shape
    )
    return (
        [run]
        if fits and input.numel() and indices.dtype == torch.long and not is_subclass(input)
        else []
    )


STAND_INS.of("aten::max_unpool2d")(functools.partial(_unpool, 2))
STAND_INS.of("aten::max_unpool3d")(functools.partial(_unpool, 3))
