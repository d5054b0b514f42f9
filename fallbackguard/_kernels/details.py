"""torch's ops whose CPU kernel differs from CUDA's in a detail."""

from typing import Any

import torch

from .layouts import Run, adopt
from .registry import ADAPTERS


@ADAPTERS.of("aten::native_batch_norm", "aten::_native_batch_norm_legit")
def _batch_norm(run: Run, *args: Any, **kwargs: Any) -> Any:
    """In evaluation CUDA still returns a mean and an inverse deviation."""
    result = run(*args, **kwargs)
    if len(args) != 8 or args[5]:
        return result
    dtype = (args[3] if result[1] is None else result[1]).dtype  # torch 1.4's CPU returns none.
    mean, variance = (statistic.detach().to(dtype) for statistic in args[3:5])
    statistics = (mean.clone(), (variance + args[7]).rsqrt())
    return (result[0], *(map(adopt, result[1:], statistics) if "out" in kwargs else statistics))


@ADAPTERS.of("aten::linspace")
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


@ADAPTERS.of("aten::log_sigmoid_backward")
def _log_sigmoid_backward(run: Run, gradient: Any, input: Any, buffer: Any) -> torch.Tensor:
    """CUDA's forward pass leaves the buffer empty."""
    return run(gradient, input, input.abs().neg().exp())
