"""`radius` as CUDA computes it: for each query, the lowest-numbered points in range, in order.

The CPU op keeps whichever points its k-d tree meets first.
"""

from typing import Any, Callable, Iterator, List, Optional, Tuple

import numpy as np
import torch

from . import clouds
from .clouds import Array, Cloud
from .registry import twin_of

OPS = ("torch_cluster::radius", "pyg::radius")
_PAIRS = 2**19  # Compared at once.
_FEWEST_QUERIES = 128
# Given indices (clouds, m) and (clouds, n), the edges between them, in order and within the cap.
Tile = Callable[[Array, Array], Array]


class Rule:
    """The kernel's test. Up to 1.5.8 it is d <= r, in 1.5.9 d < r, and since then d² < r².

    A pair whose true squared distance is under `sure` passes it, and one over `maybe` fails.
    """

    def __init__(self, r: float, dtype: Any, dims: int, is_pyg: bool) -> None:
        self._version = (1, 6) if is_pyg else clouds.cluster_version()
        self._limit = np.dtype(dtype).type(r * r if self._version >= (1, 6) else r)
        squared = float(self._limit) ** (1 if self._version >= (1, 6) else 2)
        relative, absolute = clouds.rounding_error(dtype, dims)
        self.maybe = squared * (1 + relative) + absolute
        # Past the dtype's largest number, the kernel's distances overflow.
        self.sure = min(squared, float(np.finfo(dtype).max)) * (1 - relative) - absolute

    def passes(self, points: Array, queries: Array) -> Array:
        distance = clouds.squared_distance(points.T, queries.T)
        if self._version < (1, 6):
            distance = np.sqrt(distance)
        return distance <= self._limit if self._version < (1, 5, 9) else distance < self._limit


def _regions(
    x: Array, y: Array, cloud: Cloud, margin: float, pairs: int, fewest: int
) -> Iterator[Tuple[Array, Array]]:
    """Halve the queries in space until each part, with the points near it, fits a tile."""
    queries, points = (np.arange(span.start, span.stop) for span in (cloud.queries, cloud.points))
    parts = [(queries[np.isfinite(y[queries]).all(1)], points)]  # The others match nothing.
    while parts:
        queries, points = parts.pop()
        if len(queries) * len(points) <= pairs or len(queries) <= fewest:
            yield np.sort(queries), points
            continue
        places = y.take(queries, 0).T.astype(np.float64, order="C")
        axis = (places.max(1) - places.min(1)).argmax()
        order = places[axis].argpartition(len(queries) // 2)
        others = x[:, axis].take(points).astype(np.float64)
        for side in np.split(order, [len(order) // 2]):
            along = places[axis][side]
            near = (others >= along.min() - margin) & (others <= along.max() + margin)
            parts.append((queries[side], points[near]))


def big_cloud(
    x: Array, y: Array, cloud: Cloud, rule: Rule, cap: int, tile: Tile, pairs: int, fewest: int
) -> Array:
    """One cloud that is too big for a tile. Like the kernel, a query stops once it has its fill."""
    found = np.zeros(len(y), np.int64)
    pieces: List[Tuple[Array, Array]] = []
    for queries, points in _regions(x, y, cloud, rule.maybe**0.5 * (1 + 1e-9), pairs, fewest):
        step = max(4 * cap, pairs // (8 * max(1, len(queries))))
        while len(queries) and len(points):
            step = max(1, min(step, pairs // len(queries)))
            edges, points = tile(queries[None], points[None, :step]), points[step:]
            starts = edges[0].searchsorted(queries)
            counts = np.diff(np.append(starts, edges.shape[1]))
            ranks = np.arange(edges.shape[1]) - np.repeat(starts - found[queries], counts)
            keep = ranks < cap
            pieces.append((edges.compress(keep, 1).astype(np.int32), ranks[keep].astype(np.int32)))
            found[queries] = np.minimum(found[queries] + counts, cap)
            queries, step = queries[found[queries] < cap], 2 * step

    first, edges = found.cumsum() - found, np.empty((2, found.sum()), np.int64)
    while pieces:
        (rows, columns), ranks = pieces.pop()
        places = first[rows] + ranks
        edges[0, places], edges[1, places] = rows, columns
    return edges


@twin_of(*OPS)
@clouds.quietly
def radius(
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor],
    ptr_y: Optional[torch.Tensor],
    r: float,
    max_num_neighbors: int,
    num_workers: int = 1,
    ignore_same_index: Optional[bool] = None,
) -> torch.Tensor:
    """`ignore_same_index` is pyg-lib's."""
    every, cap = clouds.clouds_of(x, y, ptr_x, ptr_y), max_num_neighbors
    xs, ys = clouds.points_of(x), clouds.points_of(y)
    rule = Rule(r, xs.dtype, xs.shape[1], ignore_same_index is not None)
    product = clouds.Product(xs, ys)

    def tile(queries: Array, points: Array) -> Array:
        near = product(queries, points).reshape(-1)
        flat = np.flatnonzero(near < rule.maybe + product.error)
        edges = clouds.pairs_at(flat, queries, points)
        keep = near.take(flat) < rule.sure - product.error
        if not keep.all():
            doubtful = np.flatnonzero(~keep)
            keep[doubtful] = rule.passes(xs[edges[1, doubtful]], ys[edges[0, doubtful]])
        if ignore_same_index:
            keep &= edges[0] != edges[1]
        return clouds.first_of_each(edges if keep.all() else edges.compress(keep, 1), cap)

    pieces = []
    for batch in clouds.batches(every, _PAIRS):
        points, queries = zip(*batch)
        if len(points[0]) * len(queries[0]) > _PAIRS:
            pieces.append(big_cloud(xs, ys, batch[0], rule, cap, tile, _PAIRS, _FEWEST_QUERIES))
        else:
            pieces.append(tile(clouds.padded(queries), clouds.padded(points)))
    return clouds.joined(pieces)
