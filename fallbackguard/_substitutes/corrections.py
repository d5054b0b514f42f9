"""Small CPU corrections, for ops whose CPU kernel differs from CUDA's in a layout or a detail.

The corrections of norms, pooling and resizing are in the files of those ops.
"""

import functools
import struct
from typing import Any, Callable, List, Optional, Sequence, Union

import torch
from torch import Tensor

from .._compat.dispatch import has_modes
from .._cpu.copies import take_layout
from .registry import Run, cpu_correction


def laid_out(tensor: Tensor, outermost_first: Sequence[int]) -> Tensor:
    """Return the tensor's values in dense memory whose axes have the given order."""
    back = sorted(range(tensor.dim()), key=list(outermost_first).__getitem__)
    return tensor.permute(*outermost_first).contiguous().permute(*back)


def _by_rows(matrices: Tensor) -> Tensor:
    return matrices.contiguous()


def _by_columns(matrices: Tensor) -> Tensor:
    return matrices.transpose(-1, -2).contiguous().transpose(-1, -2)


def _with_layout(place: Optional[int], layout: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    """Return a correction that lays out the part of a result at `place`, or for None the whole."""

    def part_of(result: Any) -> Any:
        return result if place is None else result[place]

    def correction(run: Run[Any], *args: Any, **kwargs: Any) -> Any:
        out = kwargs.get("out")
        shape_before = None if out is None else part_of(out).shape
        result = run(*args, **kwargs)
        part = part_of(result)
        if part.shape == shape_before or part.dim() < 2:  # An `out=` that fits keeps its layout.
            return result
        if out is not None:
            copy_with_layout(part, layout(part).clone())
            return result
        if place is None:
            return layout(part)
        parts = list(result)
        parts[place] = layout(part)
        return type(result)(parts)

    return correction


def copy_with_layout(out: Tensor, result: Tensor) -> Tensor:
    """Give `out` the result's layout and values, and return `out`."""
    return take_layout(out, result).copy_(result)


# The layouts below were measured on torch 2. Earlier versions used other CUDA libraries.
if has_modes:
    cpu_correction("aten::linalg_svd")(_with_layout(2, _by_rows))
    cpu_correction("aten::svd")(_with_layout(2, _by_columns))
    cpu_correction("aten::linalg_eig")(_with_layout(1, _by_rows))
    cpu_correction("aten::unique_dim", "aten::unique_consecutive")(_with_layout(0, _by_rows))
    cpu_correction("aten::nonzero_static")(_with_layout(None, _by_columns))


@cpu_correction("aten::max_unpool2d", "aten::max_unpool3d")
def _unpool(run: Run[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Make the result contiguous, as CUDA's always is."""
    return run(*args, **kwargs).contiguous()


@cpu_correction("aten::scaled_dot_product_attention")
def _attention(run: Run[Tensor], query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Lay the result out as CUDA's fused kernels do.

    Models count on that layout when they call `.transpose(1, 2).view(...)` on the result.
    """
    result = run(query, *args, **kwargs)
    fused = query.dim() == 4 and query.dtype != torch.float64 and query.size(3) % 4 == 0
    if not fused:
        return result
    mask = args[2] if len(args) > 2 else kwargs.get("attn_mask")
    if query.dtype == torch.float32 or mask is not None:
        return laid_out(result, (0, 2, 1, 3))
    return laid_out(result, sorted(range(4), key=lambda dim: -query.stride()[dim]))


def _fft_order(
    name: str,
    input: Tensor,
    s: Optional[Sequence[int]] = None,
    dim: Union[int, Sequence[int], None] = None,
    *_: object,
    **__: object,
) -> Optional[List[int]]:
    """Return the axes of cuFFT's result from the outermost, or None if MKL's order is the same."""
    axes = range(input.dim())
    if isinstance(dim, int):
        dim = [dim]
    elif dim is None:
        if name.endswith("2"):
            dim = axes[-2:]
        elif s:
            dim = axes[-len(s) :]
        else:
            dim = axes
    dims = [axis % input.dim() for axis in dim]
    if name in ("hfft2", "hfftn"):
        return [axis for axis in axes if axis != dims[-1]] + dims[-1:]
    if name in ("rfft2", "rfftn") and dims[:2] == [0, 1]:
        return [axis for axis in axes if axis not in dims] + dims[-1:] + sorted(dims[:-1])
    return None


def _fft(name: str, run: Run[Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run the transform called `name`, and give its result cuFFT's layout."""
    out: Optional[Tensor] = kwargs.pop("out", None)
    # An empty `out=` takes the transform's layout, except for a real input's full spectrum.
    if out is not None and (out.numel() or (name == "fft" and not input.is_complex())):
        return run(input, *args, out=out, **kwargs)
    result = run(input, *args, **kwargs)
    order = _fft_order(name, input, *args, **kwargs)
    if order is not None:
        result = laid_out(result, order)
    if out is None:
        return result
    # A second run makes torch's checks of `out`, and shows whether this form leaves it empty.
    run(input, *args, out=out, **kwargs)
    return copy_with_layout(out, result) if out.numel() else out


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    for _name in (_kind, f"{_kind}2", f"{_kind}n"):
        cpu_correction(f"aten::fft_{_name}")(functools.partial(_fft, _name))


@cpu_correction("aten::linspace")
def _linspace(run: Run[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Recompute integers as CUDA does: step in float32, inwards from both ends, and truncate."""
    result = run(*args, **kwargs)
    count = result.numel()
    if result.is_floating_point() or result.is_complex() or count < 3:
        return result
    start, end = result.reshape(-1)[[0, -1]].float()
    step = ((end - start) / (count - 1)).double()
    places = torch.arange(count, device="cpu").double()
    values = torch.where(places < count // 2, start + step * places, end - step * places.flip(0))
    return result.copy_(values.float().view(result.shape))


@cpu_correction("aten::log_sigmoid_backward")
def _log_sigmoid_backward(
    run: Run[Tensor], gradient: Tensor, input: Tensor, buffer: Tensor
) -> Tensor:
    """Give the CPU's kernel the buffer that it needs, which CUDA's forward pass leaves empty."""
    return run(gradient, input, input.abs().neg().exp())


@cpu_correction("torchvision::nms")
def _nms(run: Run[Tensor], boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Drop only the boxes whose overlap is over the threshold in float32, as CUDA does.

    The CPU compares with the threshold in float64, and in early versions drops an equal overlap.
    """
    (bits,) = struct.unpack("I", struct.pack("f", threshold))
    same_boxes = boxes.new_tensor([[0, 0, 1, 1]] * 2, dtype=torch.float32)
    drops_equal = len(run(same_boxes, same_boxes[:, 2].contiguous(), 1.0)) == 1
    if drops_equal:
        bits += 1  # The threshold becomes the next float32.
    (rounded,) = struct.unpack("f", struct.pack("I", bits))
    return run(boxes, scores, rounded)
