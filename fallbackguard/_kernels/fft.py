"""Fourier transforms, laid out as cuFFT leaves them."""

import functools
from typing import Any

import torch

from .layouts import Run, adopt, laid_out
from .registry import ADAPTERS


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
    result = laid_out(result, order) if order else result
    if out is None:
        return result
    run(input, *args, out=out, **kwargs)  # For its checks, and since some forms leave it empty.
    return adopt(out, result) if out.numel() else out


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    for _name in (_kind, f"{_kind}2", f"{_kind}n"):
        ADAPTERS.of(f"aten::fft_{_name}")(functools.partial(_fft, _name))
