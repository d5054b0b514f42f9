"""Stand-ins for `unfold`, and for the dilated and depthwise convolutions that skip cuDNN."""

from functools import partial
from typing import Any, List, Optional

import torch
from torch import Tensor

from .._compat.tensors import is_channels_last
from .registry import STAND_INS, Plan, pieces
from .windows import Window, like, pair, widened


@STAND_INS.of("aten::im2col")
def unfold(input: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> List[Plan]:
    def run(window: Window) -> Tensor:
        patches = window.patches(window.pad(input)).permute(0, 1, 4, 5, 2, 3)
        out = input.new_empty((len(input), patches.shape[1:4].numel(), patches.shape[4:].numel()))
        out.view(patches.shape).copy_(patches)
        return out

    window = Window.over(input, kernel_size, stride, padding, dilation) if stride else None
    return [partial(run, window)] if window else []


def _dilated(input: Tensor, weight: Tensor, bias: Any, groups: int, window: Window) -> Tensor:
    filters, columns = weight.reshape(groups, weight.size(0) // groups, -1), window.after[1]
    depth = filters.size(2)

    def product(patches: Tensor) -> Tensor:
        patches = patches.reshape(groups, depth, -1)
        if bias is None:
            return torch.bmm(filters, patches).view(weight.size(0), -1, columns)
        found = torch.baddbmm(bias.reshape(groups, -1, 1), filters, patches)
        return found.view(weight.size(0), -1, columns)

    parts = list(pieces(window.after[0], max(groups * depth, weight.size(0)) * columns))
    out = input.new_empty((input.size(0), weight.size(0), *window.after))
    for image in range(input.size(0)):
        patches = window.patches(window.pad(input.narrow(0, image, 1))).permute(0, 1, 4, 5, 2, 3)
        for rows in parts:
            out[image, :, rows] = product(patches if len(parts) == 1 else patches[..., rows, :])
    return out


def _is_depthwise(input: Tensor, weight: Tensor, groups: int) -> bool:
    return groups == input.size(1) > 1 and weight.size(1) == 1


def _for_each_filter(input: Tensor, weight: Tensor) -> Tensor:
    """Each channel, once for each of its filters."""
    times = weight.size(0) // input.size(1)
    return widened(input).unsqueeze(2).expand(-1, -1, times, -1, -1).flatten(1, 2)


def _depthwise(input: Tensor, weight: Tensor, bias: Any, window: Window) -> Tensor:
    factors = widened(weight).flatten(1).t()[:, :, None, None].unbind(0)
    total: Any = None
    for tap, factor in zip(window.taps(window.pad(_for_each_filter(input, weight))), factors):
        total = tap * factor if total is None else total.addcmul_(tap, factor)
    return like(total if bias is None else total + widened(bias)[:, None, None], input)


@STAND_INS.of("aten::conv2d")
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> List[Plan]:
    window = Window.over(input, weight.shape[2:], pair(stride), padding, dilation)
    if window is None or weight.dim() != 4 or weight.size(0) % groups:
        return []
    if (
        input.size(1) != weight.size(1) * groups
        or bias is not None
        and bias.shape != weight.shape[:1]
    ):
        return []
    if _is_depthwise(input, weight, groups) and input.dtype == weight.dtype:
        is_plain = is_channels_last(input) or not is_channels_last(weight)
        return [partial(_depthwise, input, weight, bias, window)] if is_plain else []
    if window.dilation == (1, 1) or is_channels_last(input) or is_channels_last(weight):
        return []
    return [partial(_dilated, input, weight, bias, groups, window)]


@STAND_INS.of("aten::convolution_backward")
def depthwise_backward(
    gradient: Tensor, input: Tensor, weight: Tensor, *settings: Any
) -> List[Plan]:
    _, stride, padding, dilation, is_transposed, _, groups, wanted = settings
    if is_transposed or weight.dim() != 4 or not _is_depthwise(input, weight, groups):
        return []

    def through_cudnn() -> Any:
        """torch leaves a depthwise convolution to cuDNN only if its tensors are channels-last."""
        last = [each.contiguous(memory_format=torch.channels_last) for each in (gradient, input)]
        found = torch.ops.aten.convolution_backward.default._op(*last, weight, *settings)
        to_weight = found[1] if found[1] is None else found[1].contiguous().view(weight.shape)
        return found[0] if found[0] is None else found[0].contiguous(), to_weight, found[2]

    def tap_by_tap() -> Any:
        window: Any = Window.over(input, weight.shape[2:], stride, padding, dilation)
        given, padded = widened(gradient), window.pad(_for_each_filter(input, weight))
        found: List[Any] = [None, None, gradient.sum((0, 2, 3)) if wanted[2] else None]
        if wanted[0]:
            total = given.new_zeros(padded.shape)
            for tap, factor in zip(window.taps(total), widened(weight).flatten(1).t()):
                tap.addcmul_(given, factor[:, None, None])
            by_channel = window.unpad(total).reshape(*input.shape[:2], -1, *input.shape[2:])
            found[0] = like(by_channel.sum(2), input)
        if wanted[1]:
            sums = [(tap * given).sum((0, 2, 3)) for tap in window.taps(padded)]
            found[1] = torch.stack(sums, 1).view(weight.shape).to(weight.dtype)
        return tuple(found)

    could_change = input.is_cuda and torch.backends.cudnn.enabled and not is_channels_last(input)
    return [through_cudnn, tap_by_tap] if could_change else [tap_by_tap]
