"""Adapters for torch's ops whose CPU kernel differs from CUDA's in a detail."""

from typing import Any, Tuple

import torch
from torch import Tensor

from .layouts import Run, adopt
from .registry import ADAPTERS


@ADAPTERS.of("aten::native_batch_norm", "aten::_native_batch_norm_legit")
def _batch_norm(run: Run[Tuple[Tensor, ...]], *args: Any, **kwargs: Any) -> Tuple[Tensor, ...]:
    """Add the mean and the inverse deviation, which CUDA returns even in evaluation."""
    result = run(*args, **kwargs)
    if len(args) != 8:
        return result
    running_mean, running_variance, is_training, _, eps = args[3:]
    if is_training:
        return result
    # On torch 1.4 the CPU returns None for the statistics.
    dtype = running_mean.dtype if result[1] is None else result[1].dtype
    mean = running_mean.detach().to(dtype).clone()
    inverse_deviation = (running_variance.detach().to(dtype) + eps).rsqrt()
    if "out" in kwargs:
        return result[0], adopt(result[1], mean), adopt(result[2], inverse_deviation)
    return result[0], mean, inverse_deviation


@ADAPTERS.of("aten::linspace")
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


@ADAPTERS.of("aten::log_sigmoid_backward")
def _log_sigmoid_backward(
    run: Run[Tensor], gradient: Tensor, input: Tensor, buffer: Tensor
) -> Tensor:
    """Give the CPU's kernel the buffer that it needs, which CUDA's forward pass leaves empty."""
    return run(gradient, input, input.abs().neg().exp())
