"""Adapters for torch's ops whose CPU kernel differs from CUDA's in a detail."""

from typing import Any

import torch
from torch import Tensor

from .layouts import Run
from .registry import cpu_correction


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
