"""Bilinear resize: straight into pinned memory on the CPU, or by gathering on the GPU."""

import functools
from typing import Any, Callable, Optional, Sequence, Tuple

import torch

from .. import _compat
from .._compat import CPU, HALVES
from .._cuda import copies as _copies
from .._state.process import thread
from .as_on_cuda import cpu_ignores_a_scale
from .registry import CHUNK, stand_in_for, twin_of

_OP = "aten::upsample_bilinear2d"
_upsample = torch._C._nn.upsample_bilinear2d
Scales = Tuple[Optional[float], Optional[float]]


def _target(
    image: torch.Tensor,
    output_size: Any,
    scales_h: Any = None,
    scales_w: Any = None,
    scale_factors: Optional[Sequence[float]] = None,
) -> Tuple[Tuple[int, ...], Scales]:
    """The output's size and the scales, from any of the op's signatures."""
    if isinstance(scales_h, (list, tuple)):
        scale_factors, scales_h = scales_h, None
    if output_size is None and scale_factors:
        size = tuple(int(old * scale) for old, scale in zip(image.shape[2:], scale_factors))
        return size, (scale_factors[0], scale_factors[1])
    size = (output_size,) * 2 if isinstance(output_size, int) else tuple(map(int, output_size))
    return size, (scales_h, scales_w)


def _is_ordinary(image: torch.Tensor, size: Tuple[int, ...]) -> bool:
    shaped = image.dim() == 4 and len(size) == 2 and min(*size, *image.shape) > 0
    return shaped and image.is_floating_point() and not _compat.is_subclass(image)


@twin_of(_OP)
def on_cpu(
    input: torch.Tensor, output_size: Any, align_corners: bool, *more: Any, **kw: Any
) -> Any:
    """Fresh pages and a pageable upload cost more than the resize does."""
    if "out" in kw or _compat.is_transformed():
        return NotImplemented
    size, scales = _target(input, output_size, *more, **kw)
    if not _is_ordinary(input, size):
        return NotImplemented
    if not align_corners and cpu_ignores_a_scale(input.shape, size, scales):
        return _resize(input, size, False, scales)
    if input.requires_grad or input.dtype in HALVES or _compat.is_channels_last(input):
        return NotImplemented
    (count, channels), (height, width) = input.shape[:2], size
    strides = (channels * height * width, height * width, width, 1)
    pin = _compat.is_discrete_gpu(thread.rerun)
    out = _copies.buffer((count, channels, *size), strides, input, CPU, pin)
    return _upsample(input, size, align_corners, *(scales if any(scales) else ()), out=out)


@functools.lru_cache(maxsize=64)
def _taps(
    old: int,
    new: int,
    align_corners: bool,
    scale: Optional[float],
    dtype: torch.dtype,
    device: torch.device,
) -> Tuple[torch.Tensor, ...]:
    """Each output position's two sources and their weights, rounded as the kernel rounds them."""
    if align_corners or (new == 1 and _compat.resize_to_one_takes_the_first()):
        step = (old - 1) / (new - 1) if new > 1 else 0.0
    else:
        step = 1 / scale if scale and scale > 0 else old / new
    with _compat.outside_inference_mode():  # These outlive the call, and training may save them.
        step = torch.tensor(step, dtype=dtype, device=CPU).item()
        places = torch.arange(new, dtype=torch.float64, device=CPU)
        source = places * step if align_corners else ((places + 0.5) * step - 0.5).clamp(min=0)
        source = source.to(dtype)
        low = source.long().clamp(max=old - 1)
        upper_weight = source - low.to(dtype)
        taps = (low, (low + 1).clamp(max=old - 1), 1 - upper_weight, upper_weight)
        return tuple(tap.to(device) for tap in taps)


def _blend(image: torch.Tensor, dim: int, taps: Tuple[torch.Tensor, ...]) -> torch.Tensor:
    low, high, low_weight, high_weight = taps
    if dim == 2:
        low_weight, high_weight = low_weight.unsqueeze(1), high_weight.unsqueeze(1)
    # index_select would take a slow kernel for the last dimension.
    pick = (lambda at: image[:, :, at]) if dim == 2 else (lambda at: image[:, :, :, at])
    return torch.addcmul(pick(low) * low_weight, pick(high), high_weight)


def _resize(
    image: torch.Tensor, size: Tuple[int, ...], align: bool, scales: Scales
) -> torch.Tensor:
    count, channels, height, width = image.shape
    last = _compat.is_channels_last(image)
    work = torch.float32 if image.dtype in HALVES else image.dtype
    rows = _taps(height, size[0], align, scales[0], work, image.device)
    columns = _taps(width, size[1], align, scales[1], work, image.device)

    def piece(part: torch.Tensor) -> torch.Tensor:
        if size == (height, width):  # The kernel copies, whatever the scales say.
            return part.clone()
        return _blend(_blend(part.to(work), 3, columns), 2, rows)

    planes = max(1, CHUNK // (max(height, size[0]) * max(width, size[1])))
    if planes >= count * channels and not last:
        return piece(image).to(image.dtype).contiguous()
    if last:
        out = _compat.standalone(image.new_empty((count, *size, channels)).permute(0, 3, 1, 2))
    else:
        out = image.new_empty((count, channels, *size))
    images = max(1, planes // channels)
    for n in range(0, count, images):
        for c in range(0, channels, planes):
            out[n : n + images, c : c + planes] = piece(image[n : n + images, c : c + planes])
    return out


@stand_in_for(_OP)
def on_gpu(
    input: torch.Tensor, output_size: Any, align_corners: bool, *more: Any, **kw: Any
) -> Optional[Callable[[], torch.Tensor]]:
    size, scales = _target(input, output_size, *more, **kw)
    if not _is_ordinary(input, size):
        return None
    return lambda: _resize(input, size, bool(align_corners), scales)


@stand_in_for("aten::__interpolate")
def in_scripted_code(
    input: torch.Tensor, size: Any, scale_factor: Any, mode: str, align_corners: Any, *more: Any
) -> Optional[Callable[[], torch.Tensor]]:
    """TorchScript's own form of `interpolate`. Its scale factors round differently by version."""
    if mode != "bilinear" or size is None or any(more):
        return None
    return on_gpu(input, size, bool(align_corners))
