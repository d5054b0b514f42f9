"""`grid_cluster` as CUDA computes it. The CPU op divides integers as floats."""

from typing import Optional

import numpy as np
import torch

from . import clouds
from .clouds import Array
from .registry import TWINS


@TWINS.of("torch_cluster::grid")
@clouds.quietly
def grid(
    device: torch.device,
    pos: torch.Tensor,
    size: torch.Tensor,
    start: Optional[torch.Tensor],
    end: Optional[torch.Tensor],
) -> torch.Tensor:
    points, sizes = clouds.points_of(pos), size.detach().numpy().reshape(-1)
    if len(sizes) != points.shape[1] or sizes.dtype != points.dtype:
        raise ValueError("size must have pos's dtype, and one entry for each of its dimensions")
    low = points.min(0) if start is None else start.detach().numpy()
    high = points.max(0) if end is None else end.detach().numpy()

    def cells(offsets: Array) -> Array:
        if points.dtype.kind != "f":  # C's division rounds towards zero.
            return ((offsets - np.fmod(offsets, sizes)) // sizes).astype(np.int64)
        return (offsets / sizes).astype(np.int64)

    strides = np.append(1, (cells(high - low) + 1).cumprod()[:-1])
    return torch.from_numpy((cells(points - low) * strides).sum(1))
