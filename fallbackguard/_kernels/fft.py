"""Adapters that lay Fourier transforms out as cuFFT leaves them."""

import functools
from typing import Any, List, Optional, Sequence, Union

import torch

from .layouts import Run, adopt, laid_out
from .registry import cpu_correction


def _fft_order(
    name: str,
    input: torch.Tensor,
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


def _fft(
    name: str, run: Run[torch.Tensor], input: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Run the transform called `name`, and give its result cuFFT's layout."""
    out: Optional[torch.Tensor] = kwargs.pop("out", None)
    # An empty `out=` takes the transform's layout, except for a real input's full spectrum.
    if out is not None and (out.numel() or (name == "fft" and not input.is_complex())):
        return run(input, *args, out=out, **kwargs)
    result = run(input, *args, **kwargs)
    order = _fft_order(name, input, *args, **kwargs)
    if order is not None:
        result = laid_out(result, order)
    if out is None:
        return result
    # This second run makes torch's checks of `out`, and shows whether this form leaves it empty.
    run(input, *args, out=out, **kwargs)
    return adopt(out, result) if out.numel() else out


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    for _name in (_kind, f"{_kind}2", f"{_kind}n"):
        cpu_correction(f"aten::fft_{_name}")(functools.partial(_fft, _name))
