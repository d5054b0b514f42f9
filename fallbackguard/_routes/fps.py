"""Farthest point sampling as CUDA does it: the same random starts, roundings and ties.

The CPU op draws its starts from libc's `rand()`, which no torch seed reaches.
"""

from typing import Any, Sequence

import numpy as np
import torch

from .. import _compat
from .._state import thread
from . import clouds
from .clouds import Array
from .registry import twin_of

_THREADS = 256
_POINTS = 2**16  # Clouds advance together, up to this many points.
_TABLE_PAIRS = 2**17  # Below this, all distances at once cost less than one row at each step.


def _sample(src: Array, spans: Sequence[range], starts: Array, counts: Array, far: Any) -> Array:
    index = clouds.padded(spans)
    count, width = index.shape
    # Thread t sees points t, t + 256, ..., and the lowest thread wins a tie: lay them out so.
    order = np.argsort(np.arange(width) % _THREADS, kind="mergesort")
    index = index[:, order]
    points = src.T.take(index, 1)
    best = np.where(index < 0, -1, far).astype(src.dtype)
    flat, firsts = points.reshape(len(points), -1), np.arange(count) * width

    table = None
    if index.size * width <= _TABLE_PAIRS:
        # Cloud by cloud, so that the work stays in the CPU's cache.
        each = points.transpose(1, 0, 2)
        table = np.concatenate([clouds.squared_distance(p[:, :, None], p[:, None]) for p in each])
    picks = np.empty((counts.max(), count), np.int64)
    picks[0] = order.argsort()[starts]
    for step in range(1, len(picks)):
        last = picks[step - 1] + firsts
        if table is None:
            latest = clouds.squared_distance(flat.take(last, 1)[:, :, None], points)
        else:
            latest = table.take(last, 0)
        picks[step] = np.fmin(best, latest, out=best).argmax(1)  # CUDA's min skips NaN too.
    return index.take((picks + firsts).T)[np.arange(len(picks)) < counts[:, None]]


@clouds.quietly
def _fps(src: torch.Tensor, ptr: torch.Tensor, ratio: Array, random: bool, far: float) -> Any:
    """The kernel scales the clouds' sizes in `ratio`'s dtype."""
    points, bounds = clouds.points_of(src), ptr.numpy()
    sizes = bounds[1:] - bounds[:-1]
    counts = np.ceil(sizes.astype(ratio.dtype) * ratio).astype(np.int64)
    starts = np.zeros_like(counts)
    if random:
        draws = _compat.functions.rand(len(sizes), dtype=src.dtype, device=thread.rerun)
        scaled = draws.cpu().numpy() * sizes.astype(ratio.dtype)
        starts = np.minimum(scaled.astype(np.int64), sizes - 1)

    wanted, picks = np.flatnonzero(counts), [np.empty(0, np.int64)]
    step = max(1, _POINTS // max([1, *sizes.tolist()]))
    for at in range(0, len(wanted), step):
        batch = wanted[at : at + step]
        spans = list(map(range, bounds[batch].tolist(), bounds[batch + 1].tolist()))
        picks.append(_sample(points, spans, starts[batch], counts[batch], far))
    return torch.from_numpy(np.concatenate(picks))


@twin_of("torch_cluster::fps")
def fps(src: torch.Tensor, ptr: torch.Tensor, ratio: Any, random_start: bool) -> torch.Tensor:
    ratio = ratio.numpy() if isinstance(ratio, torch.Tensor) else ratio
    if clouds.cluster_version() < (1, 6):
        return _fps(src, ptr, np.asarray(ratio, np.float32), random_start, 1e38)
    return _fps(src, ptr, ratio, random_start, 5e4)


@twin_of("pyg::fps")
def pyg_fps(
    src: torch.Tensor, ptr: torch.Tensor, ratio: float = 0.5, random_start: bool = True
) -> Any:
    return _fps(src, ptr, np.asarray(ratio, np.float32), random_start, 5e4)
