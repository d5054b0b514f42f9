"""Resizing. Bilinear goes straight into pinned memory on the CPU, or gathers on the GPU."""

import functools
from typing import Any, Callable, List, Optional, Sequence, Tuple

import torch

from .._compat.cpython import native
from .._compat.devices import CPU, is_discrete_gpu
from .._compat.modes import is_transformed, outside_inference_mode
from .._compat.tensors import HALVES, is_channels_last, is_subclass, standalone
from .._cuda import copies
from .registry import ADAPTERS, CHUNK, STAND_INS, TWINS, Plan, pieces
from .windows import like, widened

_OP = "aten::upsample_bilinear2d"
_upsample = native(vars(torch._C._nn)["upsample_bilinear2d"])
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
    return shaped and image.is_floating_point() and not is_subclass(image)


def _cpu_ignores_a_scale(
    before: Sequence[int], after: Sequence[int], scales: Sequence[Any]
) -> bool:
    """Along an axis whose size rounds to what it was, the CPU copies, and CUDA resamples."""
    kept = [a == b for a, b in zip(before[-len(scales) :], after[-len(scales) :])]
    return not all(kept) and any(same and s not in (None, 1) for same, s in zip(kept, scales))


@ADAPTERS.of(
    *(
        f"aten::upsample_{mode}{suffix}"
        for mode in ("nearest2d", "nearest3d", "bilinear2d", "bicubic2d", "trilinear3d")
        for suffix in ("", "_backward")
    )
)
def _keep_scales(
    run: Callable[..., Any], input: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    result = run(input, *args, **kwargs)
    given = [v for arg in args for v in (arg if isinstance(arg, (list, tuple)) else [arg])]
    scales = [value for value in given if isinstance(value, float)]
    aligned = any(value is True for value in given)
    if scales and not aligned and _cpu_ignores_a_scale(input.shape, result.shape, scales):
        raise ValueError("the CPU ignores a scale_factor that leaves a size unchanged: pass size=")
    return result


@TWINS.of(_OP)
def on_cpu(
    device: torch.device,
    input: torch.Tensor,
    output_size: Any,
    align_corners: bool,
    *more: Any,
    **kw: Any,
) -> Any:
    """Fresh pages and a pageable upload cost more than the resize does."""
    if "out" in kw or is_transformed():
        return NotImplemented
    size, scales = _target(input, output_size, *more, **kw)
    if not _is_ordinary(input, size):
        return NotImplemented
    if not align_corners and _cpu_ignores_a_scale(input.shape, size, scales):
        return _resize(input, size, False, scales)
    if input.requires_grad or input.dtype in HALVES or is_channels_last(input):
        return NotImplemented
    (count, channels), (height, width) = input.shape[:2], size
    strides = (channels * height * width, height * width, width, 1)
    pin = is_discrete_gpu(device)
    out = copies.buffer((count, channels, *size), strides, input, CPU, pin)
    return _upsample(input, size, align_corners, *(scales if any(scales) else ()), out=out)


@functools.lru_cache(maxsize=None)
def _one_pixel_is_the_first() -> bool:
    """Old torch resizes a row to one pixel by taking its first, not its middle."""
    row = torch.tensor([[[[0.0, 1.0]]]], device=CPU)
    return _upsample(row, (1, 1), False).item() == 0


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
    if align_corners or (new == 1 and _one_pixel_is_the_first()):
        step = (old - 1) / (new - 1) if new > 1 else 0.0
    else:
        step = 1 / scale if scale and scale > 0 else old / new
    with outside_inference_mode():  # These outlive the call, and training may save them.
        step = torch.tensor(step, dtype=dtype, device=CPU).item()
        places = torch.arange(new, dtype=torch.float64, device=CPU)
        source = places * step if align_corners else ((places + 0.5) * step - 0.5).clamp(min=0)
        source = source.to(dtype)
        low = source.long().clamp(max=old - 1)
        upper_weight = source - low.to(dtype)
        taps = (low, (low + 1).clamp(max=old - 1), 1 - upper_weight, upper_weight)
        return tuple(tap.to(device) for tap in taps)


@functools.lru_cache(maxsize=64)
def _spread_taps(shape: Tuple[int, ...], dim: int, *settings: Any) -> Tuple[torch.Tensor, ...]:
    """`_taps`, as views that fit an image. A small resize costs little but its calls."""
    taps = _taps(shape[dim], *settings)
    with outside_inference_mode():
        weights = [weight.unsqueeze(1) if dim == 2 else weight for weight in taps[2:]]
        return (*(_along(places, dim, shape) for places in taps[:2]), *weights)


def _blend(image: torch.Tensor, dim: int, *settings: Any) -> torch.Tensor:
    """`index_select` would take a slow kernel for the last dimension."""
    low, high, low_weight, high_weight = _spread_taps(image.shape, dim, *settings)
    return (image.gather(dim, low) * low_weight).addcmul_(image.gather(dim, high), high_weight)


def _along(places: torch.Tensor, dim: int, shape: Any) -> torch.Tensor:
    shape = (*shape[:dim], places.size(0), *shape[dim + 1 :])
    return (places.unsqueeze(1) if dim == 2 else places).expand(shape)


def _unblend(gradient: torch.Tensor, dim: int, taps: Any, size: int) -> torch.Tensor:
    out = gradient.new_zeros((*gradient.shape[:dim], size, *gradient.shape[dim + 1 :]))
    for places, weights in zip(taps[:2], taps[2:]):
        shares = gradient * (weights.unsqueeze(1) if dim == 2 else weights)
        out.scatter_add_(dim, _along(places, dim, gradient.shape), shares)
    return out


def _resize(
    image: torch.Tensor, size: Tuple[int, ...], align: bool, scales: Scales
) -> torch.Tensor:
    count, channels, height, width = image.shape
    last = is_channels_last(image)
    work = torch.float32 if image.dtype in HALVES else image.dtype
    rows, columns = ((size[axis], align, scales[axis], work, image.device) for axis in (0, 1))

    def piece(part: torch.Tensor) -> torch.Tensor:
        if size == (height, width):  # The kernel copies, whatever the scales say.
            return part.clone()
        return _blend(_blend(widened(part), 3, *columns), 2, *rows)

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


@STAND_INS.of(_OP)
def on_gpu(
    input: torch.Tensor, output_size: Any, align_corners: bool, *more: Any, **kw: Any
) -> List[Plan]:
    size, scales = _target(input, output_size, *more, **kw)
    if not _is_ordinary(input, size):
        return []
    return [lambda: _resize(input, size, bool(align_corners), scales)]


@STAND_INS.of(f"{_OP}_backward")
def backward_on_gpu(
    gradient: torch.Tensor, after: Any, before: Any, align_corners: bool, *more: Any, **kw: Any
) -> List[Plan]:
    size, scales = _target(gradient, after, *more, **kw)

    def run() -> torch.Tensor:
        if size == tuple(before[2:]):
            return gradient.clone()
        out = gradient.new_empty(before)
        for some in pieces(
            before[1], before[0] * max(before[2], size[0]) * max(before[3], size[1])
        ):
            part = widened(gradient[:, some])
            for axis in (0, 1):
                old, new = before[2 + axis], size[axis]
                taps = _taps(old, new, align_corners, scales[axis], part.dtype, part.device)
                part = _unblend(part, 2 + axis, taps, old)
            out[:, some] = part
        return like(out, gradient)

    return [run] if _is_ordinary(gradient, size) else []


@STAND_INS.of("aten::__interpolate")
def in_scripted_code(
    input: torch.Tensor, size: Any, scale_factor: Any, mode: str, align_corners: Any, *more: Any
) -> List[Plan]:
    """TorchScript's own form of `interpolate`. Its scale factors round differently by version."""
    if mode != "bilinear" or size is None or any(more):
        return []
    return on_gpu(input, size, bool(align_corners))
