"""`radius` as CUDA computes it: for each query, the lowest-numbered points in range, in order.

The CPU op keeps whichever points its k-d tree meets first.
"""

import functools
from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Tuple

import numpy as np
import torch

from . import clouds
from .clouds import Array, Cloud
from .registry import cpu_substitute

OPS = ("torch_cluster::radius", "pyg::radius")
_PAIRS = 2**19  # At most this many pairs are compared at once.
_FEWEST_QUERIES = 128  # A region with so few queries is not halved again.
# A Tile takes indices (clouds, m) and (clouds, n), and returns their edges, in order and capped.
Tile = Callable[[Array, Array], Array]


class Rule(NamedTuple):
    """A pair is in range if the kernel's squared distance is under `limit`.

    That is certain if the true one is under `sure`, and impossible if it is over `maybe`.
    """

    limit: "np.floating[Any]"
    sure: float
    maybe: float


def rule_for(
    r: float, dtype: "np.dtype[Any]", dims: int, ignore_same_index: Optional[bool]
) -> Rule:
    """Return the rule of the kernel that was called.

    A call with `ignore_same_index` is taken for pyg-lib's, whose test is that of torch_cluster 1.6.
    """
    if ignore_same_index is None:
        return _rule(r, dtype, dims, clouds.cluster_version())
    return _rule(r, dtype, dims, (1, 6))


@functools.lru_cache(maxsize=64)
@clouds.quietly
def _rule(r: float, dtype: "np.dtype[Any]", dims: int, version: Tuple[int, ...]) -> Rule:
    """Express a version's test as a limit on the squared distance.

    Up to 1.5.8 the kernel tests d <= r, in 1.5.9 d < r, and since then d² < r².
    """
    kind = np.dtype(dtype).type
    zero = kind(0)
    infinity = kind(np.inf)
    limit = kind(r * r)
    if version < (1, 6):
        passes = np.less_equal if version < (1, 5, 9) else np.less
        limit = kind(r) * kind(r) if r > 0 else zero
        while limit > 0 and not passes(np.sqrt(limit), kind(r)):
            limit = np.nextafter(limit, zero)
        while limit < infinity and passes(np.sqrt(limit), kind(r)):
            limit = np.nextafter(limit, infinity)
    relative, absolute = clouds.rounding_error(dtype, dims)
    sure = min(float(limit), float(np.finfo(dtype).max)) * (1 - relative) - absolute
    return Rule(limit, sure, float(limit) * (1 + relative) + absolute)


def _regions(
    x: Array, y: Array, cloud: Cloud, margin: float, pairs: int, fewest: int
) -> Iterator[Tuple[Array, Array]]:
    """Halve the queries in space until each part, with the points near it, fits a tile."""
    queries, points = (np.arange(span.start, span.stop) for span in (cloud.queries, cloud.points))
    # A query that is not finite matches nothing.
    parts = [(queries[np.isfinite(y[queries]).all(1)], points)]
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
    """Return the edges of one cloud that is too big for a tile.

    As in the kernel, a query stops once it has `cap` edges.
    """
    found = np.zeros(len(y), np.int64)
    pieces: List[Tuple[Array, Array]] = []
    for queries, points in _regions(x, y, cloud, rule.maybe**0.5 * (1 + 1e-9), pairs, fewest):
        step = max(4 * cap, pairs // (8 * max(1, len(queries))))
        while len(queries) and len(points):
            step = max(1, min(step, pairs // len(queries)))
            edges = tile(queries[None], points[None, :step])
            points = points[step:]
            starts = edges[0].searchsorted(queries)
            counts = np.diff(np.append(starts, edges.shape[1]))
            ranks = np.arange(edges.shape[1]) - np.repeat(starts - found[queries], counts)
            keep = ranks < cap
            pieces.append((edges.compress(keep, 1).astype(np.int32), ranks[keep].astype(np.int32)))
            found[queries] = np.minimum(found[queries] + counts, cap)
            queries = queries[found[queries] < cap]
            step *= 2

    first = found.cumsum() - found
    edges = np.empty((2, found.sum()), np.int64)
    while pieces:
        (rows, columns), ranks = pieces.pop()
        places = first[rows] + ranks
        edges[0, places], edges[1, places] = rows, columns
    return edges


@cpu_substitute(*OPS)
@clouds.quietly
def radius(
    device: torch.device,
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor],
    ptr_y: Optional[torch.Tensor],
    r: float,
    max_num_neighbors: int,
    num_workers: int = 1,
    ignore_same_index: Optional[bool] = None,
) -> torch.Tensor:
    """Return the (query, point) edges from each row of y to the first rows of x in range."""
    every = clouds.clouds_of(x, y, ptr_x, ptr_y)
    cap = max_num_neighbors
    xs, ys = clouds.points_of(x), clouds.points_of(y)
    rule = rule_for(r, xs.dtype, xs.shape[1], ignore_same_index)
    product = clouds.Product(xs, ys)

    @clouds.quietly
    def tile(queries: Array, points: Array) -> Array:
        """Find edges by true distances, and measure as the kernel does those near the radius."""
        near = product(queries, points).reshape(-1)
        (flat,) = (near < rule.maybe + product.error).nonzero()
        edges = clouds.pairs_at(flat, queries, points)
        (doubtful,) = (near.take(flat) >= rule.sure - product.error).nonzero()
        if len(doubtful):
            rows, columns = edges[:, doubtful]
            outside = ~(clouds.squared_distance(xs[columns].T, ys[rows].T) < rule.limit)
            if outside.any():
                edges = np.delete(edges, doubtful[outside], 1)
        if ignore_same_index:
            edges = edges.compress(edges[0] != edges[1], 1)
        return clouds.first_of_each(edges, cap)

    def search(batch: List[Cloud]) -> Array:
        points, queries = zip(*batch)
        if len(points[0]) * len(queries[0]) > _PAIRS:
            return big_cloud(xs, ys, batch[0], rule, cap, tile, _PAIRS, _FEWEST_QUERIES)
        return tile(clouds.padded(queries), clouds.padded(points))

    return clouds.joined(clouds.in_threads(search, list(clouds.batches(every, _PAIRS))))
