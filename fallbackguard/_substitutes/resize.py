"""Substitutes for bilinear resizing.

The CPU substitute writes straight into pinned memory, and the GPU substitutes gather pixels.
"""

import functools
from typing import Any, List, NamedTuple, Optional, Sequence, Tuple, Union

import torch

from .._compat.cpython import native
from .._compat.devices import CPU, is_discrete_gpu
from .._compat.modes import is_transformed, outside_inference_mode
from .._compat.namespaces import NN_FUNCTIONS
from .._compat.tensors import HALVES, is_channels_last, is_subclass, standalone
from .._cpu import copies
from .registry import (
    CHUNK,
    cached_table,
    cpu_substitute,
    gpu_substitute,
    pieces,
)
from .resize_corrections import stretches
from .windows import Setting, like, widened

_OP = "aten::upsample_bilinear2d"
_upsample = native(vars(NN_FUNCTIONS)["upsample_bilinear2d"])
Scales = Tuple[Optional[float], Optional[float]]


class _Taps(NamedTuple):
    """For each output position along one axis, its two source positions and their weights."""

    low: torch.Tensor
    high: torch.Tensor
    low_weight: torch.Tensor
    high_weight: torch.Tensor


class _Axis(NamedTuple):
    """How one axis is resized, and the dtype and device in which that is done."""

    new: int
    align_corners: bool
    scale: Optional[float]
    dtype: torch.dtype
    device: torch.device


def _target(
    image: torch.Tensor,
    output_size: Optional[Setting],
    scales_h: Union[float, List[float], Tuple[float, ...], None] = None,
    scales_w: Optional[float] = None,
    scale_factors: Optional[Sequence[float]] = None,
) -> Tuple[Tuple[int, ...], Scales]:
    """Return the output's size and the scales, from any of the op's signatures."""
    if isinstance(scales_h, (list, tuple)):  # One signature has both scales in this place.
        scale_factors = scales_h
        scales_h = None
    if output_size is None:
        if not scale_factors:
            raise TypeError("a resize needs an output size or scale factors")
        size = tuple(int(old * scale) for old, scale in zip(image.shape[2:], scale_factors))
        return size, (scale_factors[0], scale_factors[1])
    if isinstance(output_size, int):
        return (output_size, output_size), (scales_h, scales_w)
    return tuple(map(int, output_size)), (scales_h, scales_w)


def _is_ordinary(image: torch.Tensor, size: Tuple[int, ...]) -> bool:
    """Whether this resizes a plain batch of float images, and neither side is empty."""
    shaped = image.dim() == 4 and len(size) == 2 and min(*size, *image.shape) > 0
    return shaped and image.is_floating_point() and not is_subclass(image)


@cpu_substitute(_OP)
def on_cpu(
    device: torch.device,
    input: torch.Tensor,
    output_size: Optional[Setting],
    align_corners: bool,
    *more: Any,
    **kw: Any,
) -> Any:
    """Resize into a buffer that is ready for upload, or return NotImplemented.

    Fresh pages and a pageable upload cost more than the resize does.
    """
    if "out" in kw or is_transformed():
        return NotImplemented
    size, scales = _target(input, output_size, *more, **kw)
    if not _is_ordinary(input, size):
        return NotImplemented
    axes = stretches(input.shape[2:], size, scales)
    if not align_corners and any(axis.is_kept_but_scaled() for axis in axes):
        return _resize(input, size, False, scales)  # The CPU's kernel would ignore that scale.
    if input.requires_grad or input.dtype in HALVES or is_channels_last(input):
        return NotImplemented
    count, channels = input.shape[:2]
    height, width = size
    strides = (channels * height * width, height * width, width, 1)
    pin = is_discrete_gpu(device)
    out = copies.buffer((count, channels, *size), strides, input, CPU, pin)
    if any(scales):
        return _upsample(input, size, align_corners, *scales, out=out)
    return _upsample(input, size, align_corners, out=out)  # Old torch takes no scales.


@functools.lru_cache(maxsize=None)
def _one_pixel_is_the_first() -> bool:
    """Whether torch resizes a row to one pixel by taking its first, as old versions do."""
    row = torch.tensor([[[[0.0, 1.0]]]], device=CPU)
    return bool(_upsample(row, (1, 1), False).item() == 0)


@cached_table
def _taps(old: int, axis: _Axis) -> _Taps:
    """Return the taps for an axis of `old` pixels, rounded as the kernel rounds them."""
    new, align_corners, scale, dtype, device = axis
    if align_corners or (new == 1 and _one_pixel_is_the_first()):
        step = (old - 1) / (new - 1) if new > 1 else 0.0
    elif scale is not None and scale > 0:
        step = 1 / scale
    else:
        step = old / new
    with outside_inference_mode():  # The cache outlives the call, and training may save a tensor.
        step = torch.tensor(step, dtype=dtype, device=CPU).item()
        places = torch.arange(new, dtype=torch.float64, device=CPU)
        if align_corners:
            source = places * step
        else:
            source = ((places + 0.5) * step - 0.5).clamp(min=0)
        source = source.to(dtype)
        low = source.long().clamp(max=old - 1)
        high = (low + 1).clamp(max=old - 1)
        high_weight = source - low.to(dtype)
        return _Taps(*(tap.to(device) for tap in (low, high, 1 - high_weight, high_weight)))


@cached_table
def _spread_taps(shape: Tuple[int, ...], dim: int, axis: _Axis) -> _Taps:
    """Return `_taps` as views that fit an image of this shape.

    The views are cached because a small resize costs little but its calls.
    """
    taps = _taps(shape[dim], axis)
    with outside_inference_mode():
        return _Taps(
            _along(taps.low, dim, shape),
            _along(taps.high, dim, shape),
            _facing(taps.low_weight, dim),
            _facing(taps.high_weight, dim),
        )


def _blend(image: torch.Tensor, dim: int, axis: _Axis) -> torch.Tensor:
    """Resize the images along one dimension.

    The pixels are gathered, since `index_select` takes a slow kernel for the last dimension.
    """
    low, high, low_weight, high_weight = _spread_taps(image.shape, dim, axis)
    return (image.gather(dim, low) * low_weight).addcmul_(image.gather(dim, high), high_weight)


def _facing(vector: torch.Tensor, dim: int) -> torch.Tensor:
    """View a vector so that it broadcasts along the rows (2) or the columns (3) of images."""
    return vector.unsqueeze(1) if dim == 2 else vector


def _along(places: torch.Tensor, dim: int, shape: Sequence[int]) -> torch.Tensor:
    """Expand places along `dim` into an index for `gather` on images of this shape."""
    return _facing(places, dim).expand((*shape[:dim], places.size(0), *shape[dim + 1 :]))


def _unblend(gradient: torch.Tensor, dim: int, taps: _Taps, size: int) -> torch.Tensor:
    """Return the gradient of `_blend`'s input, which had `size` pixels along `dim`."""
    out = gradient.new_zeros((*gradient.shape[:dim], size, *gradient.shape[dim + 1 :]))
    for places, weights in ((taps.low, taps.low_weight), (taps.high, taps.high_weight)):
        shares = gradient * _facing(weights, dim)
        out.scatter_add_(dim, _along(places, dim, gradient.shape), shares)
    return out


def _resize(
    image: torch.Tensor, size: Tuple[int, ...], align: bool, scales: Scales
) -> torch.Tensor:
    """Resize bilinearly, first the columns and then the rows, some planes at a time."""
    count, channels, height, width = image.shape
    last = is_channels_last(image)
    work = torch.float32 if image.dtype in HALVES else image.dtype
    rows = _Axis(size[0], align, scales[0], work, image.device)
    columns = _Axis(size[1], align, scales[1], work, image.device)

    def piece(part: torch.Tensor) -> torch.Tensor:
        if size == (height, width):  # The kernel copies, whatever the scales say.
            return part.clone()
        if part.requires_grad and part.dtype == work:
            part = part.clone()  # `gather` saves its input, which the program is free to change.
        return _blend(_blend(widened(part), 3, columns), 2, rows)

    planes = max(1, CHUNK // (max(height, size[0]) * max(width, size[1])))
    if planes >= count * channels and not last:
        return piece(image).to(image.dtype).contiguous()
    if last:
        out = standalone(image.new_empty((count, *size, channels)).permute(0, 3, 1, 2))
    else:
        out = image.new_empty((count, channels, *size))
    images = max(1, planes // channels)
    for n in range(0, count, images):
        for c in range(0, channels, planes):
            out[n : n + images, c : c + planes] = piece(image[n : n + images, c : c + planes])
    return out


def _accepts(
    input: torch.Tensor, output_size: Optional[Setting], align_corners: bool, *more: Any, **kw: Any
) -> bool:
    size, _ = _target(input, output_size, *more, **kw)
    return _is_ordinary(input, size)


@gpu_substitute(_OP, accepts=_accepts)
def on_gpu(
    input: torch.Tensor, output_size: Optional[Setting], align_corners: bool, *more: Any, **kw: Any
) -> torch.Tensor:
    """Resize by gathering and blending pixels."""
    size, scales = _target(input, output_size, *more, **kw)
    return _resize(input, size, bool(align_corners), scales)


def _accepts_backward(
    gradient: torch.Tensor, after: Optional[Setting], before: Sequence[int], *more: Any, **kw: Any
) -> bool:
    return _accepts(gradient, after, *more, **kw)


@gpu_substitute(f"{_OP}_backward", accepts=_accepts_backward)
def backward_on_gpu(
    gradient: torch.Tensor,
    after: Optional[Setting],
    before: Sequence[int],
    align_corners: bool,
    *more: Any,
    **kw: Any,
) -> torch.Tensor:
    """Compute the gradient of a resize from shape `before` to size `after`, as two scatters."""
    size, scales = _target(gradient, after, *more, **kw)
    if size == tuple(before[2:]):
        return gradient.clone()
    out = gradient.new_empty(before)
    elements_of_a_channel = before[0] * max(before[2], size[0]) * max(before[3], size[1])
    for some in pieces(before[1], elements_of_a_channel):
        part = widened(gradient[:, some])
        for axis in (0, 1):
            old, new = before[2 + axis], size[axis]
            taps = _taps(old, _Axis(new, align_corners, scales[axis], part.dtype, part.device))
            part = _unblend(part, 2 + axis, taps, old)
        out[:, some] = part
    return like(out, gradient)


def _accepts_in_scripted_code(
    input: torch.Tensor,
    size: Optional[Setting],
    scale_factor: object,
    mode: str,
    align_corners: Optional[bool],
    *more: object,
) -> bool:
    """Whether the call is bilinear, and gives a size.

    A scale factor is declined, because its rounding differs between versions of torch.
    """
    if mode != "bilinear" or size is None or any(more):
        return False
    return _accepts(input, size, bool(align_corners))


@gpu_substitute("aten::__interpolate", accepts=_accepts_in_scripted_code)
def in_scripted_code(
    input: torch.Tensor,
    size: Optional[Setting],
    scale_factor: object,
    mode: str,
    align_corners: Optional[bool],
    *more: object,
) -> torch.Tensor:
    """Compute TorchScript's own form of `interpolate`."""
    return on_gpu(input, size, bool(align_corners))
