"""CPU corrections for resizing, where the CPU's kernels read other pixels than CUDA's.

Nearest: some of the CPU's kernels ignore the scale of an axis whose size is kept or doubled, and
some round a pixel's place differently. CUDA's backward kernel rounds in a way of its own, so it is
not always the exact gradient of its forward kernel. Both passes are redone with CUDA's indices.

Other modes: the devices differ in when they copy an axis whose size is kept, ignoring its scale.
"""

import functools
import math
from typing import Any, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from .._compat.devices import CPU
from .registry import Run, cpu_correction
from .windows import widened

_KERNELS = (
    *(f"upsample_nearest{dims}d" for dims in (1, 2, 3)),
    *(f"_upsample_nearest_exact{dims}d" for dims in (1, 2, 3)),
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
)
_SCALE_NAMES = {1: ["scales"], 2: ["scales_h", "scales_w"], 3: ["scales_d", "scales_h", "scales_w"]}


class Stretch(NamedTuple):
    """One axis of a resize: its size before and after, and the scale if the kernel is given one."""

    old: int
    new: int
    scale: Optional[float]

    def is_kept_but_scaled(self) -> bool:
        """Whether a scale other than 1 gives a size that rounds to what it was."""
        return self.old == self.new and self.scale not in (None, 1)

    def is_by_power_of_two(self) -> bool:
        """Whether the factor is a power of two, so that no kernel has anything to round."""
        factor = self.new / self.old
        return math.frexp(factor)[0] == 0.5 and self.scale in (None, factor)


def stretches(
    before: Sequence[int], after: Sequence[int], scales: Sequence[Optional[float]]
) -> List[Stretch]:
    """Return the axes of a resize between two sizes. To torch, a scale of 0 or less is no scale."""
    given = [scale if scale is not None and scale > 0 else None for scale in scales]
    return [Stretch(*axis) for axis in zip(before, after, given)]


def _float32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32, device=CPU).item()


def _sources(axis: Stretch, shift: float) -> Tensor:
    """Return, for each output pixel, the input pixel that CUDA's forward kernel copies."""
    step = _float32(1 / axis.scale if axis.scale else axis.old / axis.new)
    places = (torch.arange(axis.new, dtype=torch.float64, device=CPU) + shift) * step
    return places.float().long().clamp(max=axis.old - 1)


def _receivers(axis: Stretch, shift: float) -> Tensor:
    """Return, for each output pixel, the input pixel to which CUDA's backward kernel adds it."""
    step = _float32(axis.scale or axis.new / axis.old)
    pixels = torch.arange(axis.old, device=CPU)
    starts = (pixels.double() * step - shift).float().ceil().long().clamp(max=axis.new)
    ends = torch.cat([starts[1:], starts.new_full((1,), axis.new)])
    return pixels.repeat_interleave(ends - starts)


def _picked(image: Tensor, indices: Sequence[Tensor]) -> Tensor:
    picked = widened(image)
    for dim, index in reversed(list(enumerate(indices, 2))):
        picked = picked.index_select(dim, index)
    return picked


def _nearest(kernel: str, given: Tensor, result: Tensor, axes: List[Stretch]) -> Tensor:
    """Return the result of a nearest resize, or of its backward op, with CUDA's pixels."""
    if all(axis.is_by_power_of_two() for axis in axes):
        return result
    is_image = len(axes) == 2  # Only CUDA's 2D kernels have short cuts.
    if is_image and given.shape == result.shape:
        return result.copy_(given)
    shift = 0.5 if "exact" in kernel else 0.0

    if kernel.endswith("_backward"):
        total = widened(given)
        for dim, axis in enumerate(axes, 2):
            zeros = total.new_zeros((*total.shape[:dim], axis.old, *total.shape[dim + 1 :]))
            total = zeros.index_add(dim, _receivers(axis, shift), total)
        return result.copy_(total)

    sources = [
        _sources(axis._replace(scale=None) if is_image and axis.old == axis.new else axis, shift)
        for axis in axes
    ]
    if not result.requires_grad:
        return result.copy_(_picked(given, sources))
    # The history is that of the backward kernel's pixels, and the values are the forward kernel's.
    receivers = [_receivers(axis, shift) for axis in axes]
    result = torch.empty_like(result).copy_(_picked(given, receivers))
    if not all(map(torch.equal, sources, receivers)):
        result.detach().copy_(_picked(given.detach(), sources))
    return result


def _blended(kernel: str, given: Tensor, result: Tensor, axes: List[Stretch]) -> Tensor:
    """Return the result of a linear or cubic resize, or raise an error if it is not CUDA's."""
    is_antialiased = "_aa" in kernel
    if kernel.endswith("_aa") and axes[1].new == 1 < axes[0].new:
        raise ValueError("the CPU's antialiased resize is wrong for a result one pixel wide")
    if not any(axis.is_kept_but_scaled() for axis in axes):
        return result
    if not is_antialiased and given.shape == result.shape:
        return result.copy_(given)  # CUDA copies, whatever the scales say.
    if is_antialiased or "linear" in kernel:
        raise ValueError("the CPU ignores a scale_factor that leaves a size unchanged: pass size=")
    return result


def _corrected(
    kernel: str, given: Tensor, result: Tensor, scales: Sequence[Optional[float]]
) -> Tensor:
    """Return what CUDA's kernel makes of `given`, of which the CPU's has made `result`."""
    if not result.numel() or result.is_quantized:
        return result
    before, after = (result, given) if kernel.endswith("_backward") else (given, result)
    axes = stretches(before.shape[2:], after.shape[2:], scales)
    return (_nearest if "nearest" in kernel else _blended)(kernel, given, result, axes)


def _resize(kernel: str, run: Run[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Correct a resize or its backward op, in any of their signatures."""
    result = run(*args, **kwargs)
    scale_names = _SCALE_NAMES[result.dim() - 2]
    names = ["input", "output_size"]
    if kernel.endswith("_backward"):
        names.append("input_size")
    if "nearest" not in kernel:
        names.append("align_corners")
    named = dict(zip(names + scale_names, args), **kwargs)
    given = next(named[name] for name in ("input", "self", "grad_output") if name in named)
    scales = named.get("scale_factors") or [named.get(name) for name in scale_names]
    if isinstance(scales[0], (list, tuple)):  # One signature has all the scales in this place.
        scales = scales[0]
    if named.get("align_corners"):
        scales = [None] * len(scale_names)
    return _corrected(kernel, given, result, scales)


for _kernel in _KERNELS:
    for _name in (_kernel, f"{_kernel}_backward"):
        cpu_correction(f"aten::{_name}")(functools.partial(_resize, _name))


@cpu_correction("aten::__interpolate")
def _resize_in_scripted_code(run: Run[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Correct TorchScript's own form of `interpolate`.

    That form passes its scales to the kernel only with `recompute_scale_factor=False`.
    """
    result = run(*args, **kwargs)
    names = ("input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor")
    named = dict(zip(names, args), **kwargs)
    mode = named.get("mode", "nearest")
    if mode == "area":
        return result
    scales = None
    if named.get("recompute_scale_factor") is False and not named.get("align_corners"):
        scales = named.get("scale_factor")
    if not isinstance(scales, (list, tuple)):
        scales = [scales] * (result.dim() - 2)
    return _corrected(mode, named["input"], result, scales)
