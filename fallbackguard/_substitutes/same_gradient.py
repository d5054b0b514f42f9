"""Inputs that need not be kept, because another one is known to give the same gradient.

A refused backward step is rescued by running its op again. Autograd saves no input for the ops
here, so keeping one for that would cost a healthy program memory.
"""

import functools
import re
from typing import Any, Callable, Optional, Sequence

import torch
from torch import Tensor

# `remake(picks, *args)` gives a first argument to use in place of the real one, of which `args[0]`
# has only the shape. `picks` are the op's results that need no gradient.
Remake = Callable[..., Tensor]

_LINEAR = re.compile(
    r"aten::(_?upsample_.*|(adaptive_)?avg_pool[123]d|max_unpool[23]d|\w+_pad[123]d|pad"
    r"|im2col|col2im|flip|roll|rot90|embedding|masked_select)$"
    r"|torchvision::(roi_align|ps_roi_align|ps_roi_pool)$"
    r"|torch_scatter::((scatter|segment)_(sum|mean)(_coo|_csr)?|gather_(coo|csr))$"
)
_PICKS = re.compile(r"torch_scatter::(scatter|segment)_(min|max)(_coo|_csr)?$")


def _zeros(picks: Sequence[Tensor], input: Tensor, *others: Any) -> Tensor:
    """Return zeros, since an op that is linear in its input has one gradient for all inputs."""
    return input.new_zeros(input.shape)


def _only_the_picked(
    worst: float, is_scatter: bool, picks: Sequence[Tensor], input: Tensor, *others: Any
) -> Tensor:
    """Return an input from which torch_scatter's minimum or maximum picks the same elements."""
    dim = others[1] if is_scatter else others[0].dim() - 1
    shape = list(input.shape)
    shape[dim] += 1  # A group with nothing in it picks the place past the end.
    padded = torch.full(shape, worst, device=input.device).scatter_(dim, picks[0], 0.0)
    return padded.narrow(dim, 0, input.size(dim)).to(input.dtype).contiguous()


@functools.lru_cache(maxsize=None)
def remake_for(qualified: str) -> Optional[Remake]:
    """Return how to replace the op's first argument, or None if its gradient needs the real one."""
    if _LINEAR.match(qualified):
        return _zeros
    found = _PICKS.match(qualified)
    if found is None:
        return None
    worst = float("inf") if found.group(2) == "min" else float("-inf")
    return functools.partial(_only_the_picked, worst, found.group(1) == "scatter")
