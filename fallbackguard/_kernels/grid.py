"""`grid_cluster` as CUDA computes it. The CPU op divides integers as floats."""

from typing import Optional

import numpy as np
import torch

from . import clouds
from .clouds import Array
from .registry import cpu_substitute


@cpu_substitute("torch_cluster::grid")
@clouds.quietly
def grid(
    device: torch.device,
    pos: torch.Tensor,
    size: torch.Tensor,
    start: Optional[torch.Tensor],
    end: Optional[torch.Tensor],
) -> torch.Tensor:
    """Return the number of the voxel that each point lies in."""
    points = clouds.points_of(pos)
    sizes = size.detach().numpy().reshape(-1)
    if len(sizes) != points.shape[1] or sizes.dtype != points.dtype:
        raise ValueError("size must have pos's dtype, and one entry for each of its dimensions")
    low = points.min(0) if start is None else start.detach().numpy()
    high = points.max(0) if end is None else end.detach().numpy()

    def cells(offsets: Array) -> Array:
        """Return how many whole voxels fit in each offset."""
        if points.dtype.kind == "f":
            quotients = offsets / sizes
        else:  # C's division rounds towards zero.
            quotients = (offsets - np.fmod(offsets, sizes)) // sizes
        return np.asarray(quotients, np.int64)

    strides = np.append(1, (cells(high - low) + 1).cumprod()[:-1])
    return torch.from_numpy((cells(points - low) * strides).sum(1))
