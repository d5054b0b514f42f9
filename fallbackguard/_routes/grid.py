"""`grid_cluster` as CUDA computes it. The CPU op divides integers as floats, and rounds half late."""

from typing import Optional

import torch

from . import clouds
from .registry import twin_of


@twin_of("torch_cluster::grid")
def grid(
    pos: torch.Tensor,
    size: torch.Tensor,
    start: Optional[torch.Tensor],
    end: Optional[torch.Tensor],
) -> torch.Tensor:
    dtype, pos = pos.dtype, clouds.widened(pos.detach().flatten(1))
    if size.numel() != pos.size(1) or size.dtype != dtype:
        raise ValueError("size must have pos's dtype, and one entry for each of its dimensions")
    size = clouds.widened(size.detach()).view(-1)
    start = pos.min(0)[0] if start is None else clouds.widened(start.detach())
    end = pos.max(0)[0] if end is None else clouds.widened(end.detach())

    def cells(places: torch.Tensor) -> torch.Tensor:
        offset = clouds.rounded(places - start, dtype)
        if not dtype.is_floating_point:
            return (offset.double() / size.double()).long()
        return clouds.rounded(offset / size, dtype).long()

    strides = torch.cat([size.new_ones(1, dtype=torch.long), (cells(end) + 1).cumprod(0)[:-1]])
    return (cells(pos) * strides).sum(1)
