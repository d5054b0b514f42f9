"""Uniform `random_walk` as CUDA does it: the same draws, used in the same order."""

from typing import Any

import torch

from .._compat.devices import CPU
from . import clouds
from .registry import cpu_substitute


@cpu_substitute("torch_cluster::random_walk")
def random_walk(
    device: torch.device,
    rowptr: torch.Tensor,
    col: torch.Tensor,
    start: torch.Tensor,
    walk_length: int,
    p: float,
    q: float,
) -> Any:
    """Return the nodes and the edges of each walk, or NotImplemented if CUDA cannot be matched."""
    # For biased walks CUDA seeds itself from the clock, so there is nothing to match.
    if (p, q) != (1, 1) or clouds.cluster_version() < (1, 5, 8):
        return NotImplemented
    shape = (len(start), walk_length)
    draws = torch.rand(shape, dtype=torch.float32, device=device).to(CPU)
    nodes = start.new_empty((len(start), walk_length + 1))
    edges = start.new_empty(shape)
    nodes[:, 0] = here = start
    targets = torch.cat([col, col.new_zeros(1)])  # Edge -1, from a dead end, must index something.
    for step, draw in enumerate(draws.view(walk_length, len(start))):
        first = rowptr[here]
        degree = rowptr[here + 1] - rowptr[here]
        edge = (first + (draw * degree.float()).long()).masked_fill_(degree == 0, -1)
        here = torch.where(degree == 0, here, targets[edge])
        nodes[:, step + 1] = here
        edges[:, step] = edge
    return nodes, edges
