"""Ops whose CPU kernel gives the GPU's values in another layout, or differs in a detail."""

import functools
import struct
from typing import Any, Callable, Optional, Sequence

import torch

from .. import _compat
from .registry import adapter_of

Run = Callable[..., Any]


def _laid_out(tensor: torch.Tensor, outermost_first: Sequence[int]) -> torch.Tensor:
    back = sorted(range(tensor.dim()), key=list(outermost_first).__getitem__)
    return tensor.permute(*outermost_first).contiguous().permute(*back)


def _by_rows(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.contiguous()


def _by_columns(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.transpose(-1, -2).contiguous().transpose(-1, -2)


def _relay(place: Optional[int], layout: Callable[[torch.Tensor], torch.Tensor]) -> Run:
    """An adapter that gives the result, or one part of it, this layout."""

    def adapter(run: Run, *args: Any, **kwargs: Any) -> Any:
        out = kwargs.get("out")
        given = None if out is None else (out if place is None else out[place]).shape
        result = run(*args, **kwargs)
        part = result if place is None else result[place]
        if part.shape == given or part.dim() < 2:  # An `out=` that fits keeps its own layout.
            return result
        if out is not None:
            _adopt(part, layout(part).clone())
            return result
        if place is None:
            return layout(part)
        return type(result)([layout(part) if at == place else one for at, one in enumerate(result)])

    return adapter


def _adopt(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    out.resize_(result.numel()).as_strided_(result.shape, result.stride())
    return out.copy_(result)


if _compat.has_modes:  # Measured on torch 2. Earlier ones used other CUDA libraries for these.
    adapter_of("aten::linalg_svd")(_relay(2, _by_rows))
    adapter_of("aten::svd")(_relay(2, _by_columns))
    adapter_of("aten::linalg_eig")(_relay(1, _by_rows))
    adapter_of("aten::unique_dim", "aten::unique_consecutive")(_relay(0, _by_rows))
    adapter_of("aten::nonzero_static")(_relay(None, _by_columns))


@adapter_of("aten::max_unpool2d", "aten::max_unpool3d")
def _unpool(run: Run, *args: Any, **kwargs: Any) -> torch.Tensor:
    return run(*args, **kwargs).contiguous()


@adapter_of("aten::scaled_dot_product_attention")
def _attention(run: Run, query: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Models count on `.transpose(1, 2).view(...)` of what the fused kernels return."""
    result = run(query, *args, **kwargs)
    fused = query.dim() == 4 and query.dtype != torch.float64 and query.size(3) % 4 == 0
    if not fused:
        return result
    mask = args[2] if len(args) > 2 else kwargs.get("attn_mask")
    if query.dtype == torch.float32 or mask is not None:
        return _laid_out(result, (0, 2, 1, 3))
    return _laid_out(result, sorted(range(4), key=lambda dim: -query.stride(dim)))


def _fft_order(
    name: str, input: torch.Tensor, s: Any = None, dim: Any = None, *_: Any, **__: Any
) -> Any:
    """The result's axes from the outermost, where cuFFT's steps leave another order than MKL's."""
    axes = range(input.dim())
    if dim is None:
        dim = axes[-2:] if name[-1] == "2" else axes[-len(s) :] if s else axes
    dims = [d % input.dim() for d in ([dim] if isinstance(dim, int) else dim)]
    if name in ("hfft2", "hfftn"):
        return [axis for axis in axes if axis != dims[-1]] + dims[-1:]
    if name in ("rfft2", "rfftn") and dims[:2] == [0, 1]:
        return [axis for axis in axes if axis not in dims] + dims[-1:] + sorted(dims[:-1])
    return None


def _fft(name: str, run: Run, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    out = kwargs.pop("out", None)
    # An empty `out=` takes the transform's layout, but for a real input's full spectrum.
    if out is not None and (out.numel() or (name == "fft" and not input.is_complex())):
        return run(input, *args, out=out, **kwargs)
    result = run(input, *args, **kwargs)
    order = _fft_order(name, input, *args, **kwargs)
    result = _laid_out(result, order) if order else result
    if out is None:
        return result
    run(input, *args, out=out, **kwargs)  # For its checks, and since some forms leave it empty.
    return _adopt(out, result) if out.numel() else out


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    for _name in (_kind, f"{_kind}2", f"{_kind}n"):
        adapter_of(f"aten::fft_{_name}")(functools.partial(_fft, _name))


@adapter_of("aten::native_batch_norm", "aten::_native_batch_norm_legit")
def _batch_norm(run: Run, *args: Any, **kwargs: Any) -> Any:
    """In evaluation CUDA still returns a mean and an inverse deviation."""
    result = run(*args, **kwargs)
    if len(args) != 8 or args[5]:
        return result
    mean, variance = (statistic.detach().to(result[1].dtype) for statistic in args[3:5])
    statistics = (mean.clone(), (variance + args[7]).rsqrt())
    return (result[0], *(map(_adopt, result[1:], statistics) if "out" in kwargs else statistics))


def cpu_ignores_a_scale(before: Sequence[int], after: Sequence[int], scales: Sequence[Any]) -> bool:
    """Along an axis whose size rounds to what it was, the CPU copies, and CUDA resamples."""
    kept = [a == b for a, b in zip(before[-len(scales) :], after[-len(scales) :])]
    return not all(kept) and any(same and s not in (None, 1) for same, s in zip(kept, scales))


@adapter_of(
    *(
        f"aten::upsample_{mode}{suffix}"
        for mode in ("nearest2d", "nearest3d", "bilinear2d", "bicubic2d", "trilinear3d")
        for suffix in ("", "_backward")
    )
)
def _resize(run: Run, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    result = run(input, *args, **kwargs)
    given = [v for arg in args for v in (arg if isinstance(arg, (list, tuple)) else [arg])]
    scales = [value for value in given if isinstance(value, float)]
    aligned = any(value is True for value in given)
    if scales and not aligned and cpu_ignores_a_scale(input.shape, result.shape, scales):
        raise ValueError("the CPU ignores a scale_factor that leaves a size unchanged: pass size=")
    return result


@adapter_of("aten::linspace")
def _linspace(run: Run, *args: Any, **kwargs: Any) -> torch.Tensor:
    """For integers CUDA steps in float32, inwards from both ends, and truncates."""
    result = run(*args, **kwargs)
    count = result.numel()
    if result.is_floating_point() or result.is_complex() or count < 3:
        return result
    start, end = result.reshape(-1)[[0, -1]].float()
    step, places = (
        ((end - start) / (count - 1)).double(),
        torch.arange(count, device="cpu").double(),
    )
    values = torch.where(places < count // 2, start + step * places, end - step * places.flip(0))
    return result.copy_(values.float().view(result.shape))


@adapter_of("aten::log_sigmoid_backward")
def _log_sigmoid_backward(run: Run, gradient: Any, input: Any, buffer: Any) -> torch.Tensor:
    """CUDA's forward pass leaves the buffer empty."""
    return run(gradient, input, input.abs().neg().exp())


@adapter_of("torchvision::nms")
def _nms(run: Run, boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> torch.Tensor:
    """CUDA drops a box whose overlap is over the threshold in float32.

    The CPU compares with it in float64, and in early versions drops an equal overlap too.
    """
    (bits,) = struct.unpack("I", struct.pack("f", threshold))
    twins = boxes.new_tensor([[0, 0, 1, 1]] * 2, dtype=torch.float32)
    drops_equal = len(run(twins, twins[:, 2].contiguous(), 1.0)) == 1
    return run(boxes, scores, struct.unpack("f", struct.pack("I", bits + drops_equal))[0])
