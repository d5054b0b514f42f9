"""Adapters for max pooling, where a window may meet no pixel.

That happens if dilation steps over the image or, before torch 1.8, if `ceil_mode` starts a window
past it. Such a window has no gradient. The CPU's backward pass follows its index, to another row or
out of the tensor's memory.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .layouts import Run
from .registry import cpu_correction
from .windows import pair, widened


def _pool(dims: int, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return the maxima and their places, with no history."""
    pool = getattr(F, f"max_pool{dims}d_with_indices")
    return pool(widened(input.detach()), *args, **kwargs)


def _is_empty(dims: int, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return whether each window meets no pixel."""
    largest: Tensor = _pool(dims, torch.zeros_like(input), *args, **kwargs)[0]
    return largest != 0


def _forward(dims: int, run: Run[Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Give the maxima a history that leaves empty windows out."""
    result = run(input, *args, **kwargs)
    values = result if isinstance(result, Tensor) else result[0]
    if not values.requires_grad or not (widened(values.detach()) == -math.inf).any():
        return result
    is_empty = _is_empty(dims, input, *args, **kwargs)
    places = _pool(dims, input, *args, **kwargs)[1].masked_fill(is_empty, 0)
    picked = widened(input).flatten(-dims).gather(-1, places.flatten(-dims)).view(places.shape)
    safe = torch.empty_like(values).copy_(picked.masked_fill(is_empty, -math.inf))
    return safe if values is result else (safe, result[1])


def _backward(
    dims: int, run: Run[Tensor], gradient: Tensor, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Send an empty window's gradient, as a zero, to the first pixel."""
    # Autograd gives six more arguments. A torch that shows us this op has no cause but dilation.
    if len(args) != 6 or max(pair(args[3])) == 1:
        return run(gradient, input, *args, **kwargs)
    *settings, places = args
    is_empty = _is_empty(dims, input, *settings)
    gradient, places = gradient.masked_fill(is_empty, 0), places.masked_fill(is_empty, 0)
    return run(gradient, input, *settings, places, **kwargs)


for _dims in (1, 2, 3):
    _name = f"aten::max_pool{_dims}d"
    cpu_correction(_name, f"{_name}_with_indices")(functools.partial(_forward, _dims))
    if _dims > 1:
        cpu_correction(f"{_name}_with_indices_backward")(functools.partial(_backward, _dims))
