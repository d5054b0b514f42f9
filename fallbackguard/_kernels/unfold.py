"""Stand-ins for the `im2col` kernel: `unfold` itself, and the dilated convolution built on it."""

from typing import Any, Callable, Optional, Tuple

import torch

from .._compat.tensors import is_channels_last, is_subclass
from .registry import CHUNK, STAND_INS

Pair = Tuple[int, ...]
Plan = Optional[Callable[[], torch.Tensor]]


def _pair(value: Any) -> Pair:
    values = (value,) if isinstance(value, int) else tuple(map(int, value))
    return values * 2 if len(values) == 1 else values


def _windows(image: torch.Tensor, kernel: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Any:
    """A view of every patch, as (image, channel, kernel row, kernel column, row, column)."""
    if any(padding):
        image = torch.constant_pad_nd(image, (padding[1], padding[1], padding[0], padding[0]))
    for axis in (0, 1):
        image = image.unfold(2 + axis, dilation[axis] * (kernel[axis] - 1) + 1, stride[axis])
    return image[..., :: dilation[0], :: dilation[1]].permute(0, 1, 4, 5, 2, 3)


def _is_ordinary(image: torch.Tensor, padding: Pair, *positive: Pair) -> bool:
    pairs = all(len(pair) == 2 for pair in (padding, *positive))
    in_range = pairs and min(padding) >= 0 and min(map(min, positive)) > 0
    shaped = image.dim() == 4 and image.numel() > 0
    return in_range and shaped and image.is_floating_point() and not is_subclass(image)


@STAND_INS.of("aten::im2col")
def unfold(input: torch.Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Plan:
    kernel, dilation, padding, stride = map(_pair, (kernel_size, dilation, padding, stride))
    if not _is_ordinary(input, padding, kernel, dilation, stride):
        return None

    def run() -> torch.Tensor:
        windows = _windows(input, kernel, dilation, padding, stride)
        count, channels, _, _, rows, columns = windows.shape
        out = input.new_empty((count, channels * kernel[0] * kernel[1], rows * columns))
        out.view(windows.shape).copy_(windows)
        return out

    return run


@STAND_INS.of("aten::conv2d")
def dilated_convolution(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: Optional[torch.Tensor] = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Plan:
    kernel, dilation, padding, stride = map(_pair, (weight.shape[2:], dilation, padding, stride))
    if dilation == (1, 1) or not _is_ordinary(input, padding, kernel, dilation, stride):
        return None
    if weight.dim() != 4 or input.size(1) != weight.size(1) * groups or weight.size(0) % groups:
        return None
    if is_channels_last(input) or is_channels_last(weight):
        return None

    def run() -> torch.Tensor:
        filters = weight.reshape(groups, weight.size(0) // groups, -1)
        depth = filters.size(2)
        out: Any = None
        for n in range(input.size(0)):
            windows = _windows(input[n : n + 1], kernel, dilation, padding, stride)[0]
            rows, columns = windows.shape[-2:]
            if out is None:
                out = input.new_empty((input.size(0), weight.size(0), rows, columns))
            step = max(1, CHUNK // (max(groups * depth, weight.size(0)) * columns))
            for row in range(0, rows, step):
                patches = windows[..., row : row + step, :].reshape(groups, depth, -1)
                if bias is None:
                    piece = torch.bmm(filters, patches)
                else:
                    piece = torch.baddbmm(bias.reshape(groups, -1, 1), filters, patches)
                out[n, :, row : row + step] = piece.view(weight.size(0), -1, columns)
        return out

    return run
