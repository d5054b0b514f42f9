"""Farthest point sampling as CUDA does it: the same random starts, roundings and ties.

The CPU op draws its starts from libc's `rand()`, which no torch seed reaches.
"""

import functools
from typing import Any, Callable, Iterator, Optional, Sequence

import numpy as np
import torch

from .. import _compat
from .._state import thread
from . import clouds
from .clouds import Array
from .registry import twin_of

_THREADS = 256
_POINTS = 2**16  # Clouds advance together, up to this many points.
_TABLE_PAIRS = 2**20  # Below this, all distances at once cost less than one row at each step.


def _walk(
    distances: Callable[[Array], Array], best: Array, first: Array, steps: int
) -> Iterator[Array]:
    """Each step's picks, as flat places in `best`, which is kept up to date."""
    rows = np.arange(len(best)) * best.shape[1]
    last = first + rows
    yield last
    for _ in range(steps - 1):
        last = np.fmin(best, distances(last), out=best).argmax(1)  # CUDA's min skips NaN too.
        last += rows
        yield last


def _from_a_table(
    src: Array, index: Array, best: Array, first: Array, counts: Array
) -> Optional[Array]:
    """The picks by true distances, or None if one was so close that roundings could change it."""
    product = clouds.Product(src, src)
    table, best = product(index, index).reshape(index.size, -1), best.astype(np.float64)
    history, picks = np.empty((counts.max(), *best.shape)), []
    for step, last in enumerate(
        _walk(functools.partial(table.take, axis=0), best, first, len(history))
    ):
        history[step] = best
        picks.append(last)
    relative, absolute = clouds.rounding_error(src.dtype, src.shape[1])
    close = history.max(2, keepdims=True) * (1 - 3 * relative) - 3 * (absolute + product.error)
    rivals = (history >= close).sum(2)[1:] > 1
    return (
        None if (rivals & (np.arange(1, len(history))[:, None] < counts)).any() else np.array(picks)
    )


def _sample(src: Array, spans: Sequence[range], starts: Array, counts: Array, far: float) -> Array:
    index = clouds.padded(spans)
    # Thread t sees points t, t + 256, ..., and the lowest thread wins a tie: lay them out so.
    order = np.argsort(np.arange(index.shape[1]) % _THREADS, kind="mergesort")
    index, first = index[:, order], order.argsort()[starts]
    best = np.where(index < 0, -1, far).astype(src.dtype)
    is_small = index.size * len(order) <= _TABLE_PAIRS and src.dtype != np.float16
    picks = _from_a_table(src, index, best, first, counts) if is_small else None
    if picks is None:
        points = src.T.take(index, 1)
        flat = points.reshape(len(points), -1)

        def exactly(last: Array) -> Array:
            return clouds.squared_distance(flat.take(last, 1)[:, :, None], points)

        picks = np.array(list(_walk(exactly, best, first, counts.max())))
    return index.take(picks.T)[np.arange(len(picks)) < counts[:, None]]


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
