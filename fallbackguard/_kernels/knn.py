"""`knn` and `nearest` as CUDA computes them, ties included.

The CPU's `knn` orders ties by its k-d tree and has no cosine form. `nearest` has no CPU op.
"""

from typing import Any, Iterator, List, Optional, Tuple

import numpy as np
import torch

from . import clouds
from .clouds import Array, Cloud
from .registry import TWINS

_PAIRS = 2**19
_NEAREST_THREADS = 1024


def _cosine_distance(a: Array, b: Array) -> Array:
    similarity = clouds.dot(a, b) / (np.sqrt(clouds.dot(a, a)) * np.sqrt(clouds.dot(b, b)))
    return (1 - similarity.astype(np.float64)).astype(a.dtype)


def _unit(points: Array) -> Array:
    wide = points.astype(np.float64)
    return wide / np.linalg.norm(wide, axis=1, keepdims=True)


def _tiles(every: List[Cloud]) -> Iterator[Tuple[Array, Array]]:
    for batch in clouds.batches(every, _PAIRS):
        points, queries = map(clouds.padded, zip(*batch))
        step = max(1, _PAIRS // points.size)
        for start in range(0, queries.shape[1], step):
            yield queries[:, start : start + step], points


@clouds.quietly
def _search(
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor],
    ptr_y: Optional[torch.Tensor],
    k: int,
    cosine: bool,
    too_far: float,
    threads: Optional[int] = None,
) -> torch.Tensor:
    xs, ys = clouds.points_of(x), clouds.points_of(y)
    relative, absolute = clouds.rounding_error(xs.dtype, xs.shape[1])
    product, measure = clouds.Product(xs, ys), clouds.squared_distance
    if cosine:  # Between unit vectors, the squared distance is twice the cosine distance.
        product, measure = clouds.Product(_unit(xs), _unit(ys)), _cosine_distance
        absolute = 8 * relative
    pieces = []
    for queries, points in _tiles(clouds.clouds_of(x, y, ptr_x, ptr_y)):
        near, last = product(queries, points), min(k, points.shape[1]) - 1
        near[near != near] = np.inf
        kth = np.partition(near, last, 2)[:, :, last : last + 1]
        reach = kth * (1 + 3 * relative) + 3 * (absolute + product.error)
        flat = np.flatnonzero((near <= reach) & (near < np.inf))
        edges = clouds.pairs_at(flat, queries, points)
        distance = measure(xs[edges[1]].T, ys[edges[0]].T)
        # Thread t sees points t, t + threads, ..., and the lowest thread wins a tie.
        thread = flat % points.shape[1] % (threads or 1)
        order = np.lexsort((thread, distance, edges[0]))
        order = order[distance[order] < xs.dtype.type(too_far)]
        pieces.append(clouds.first_of_each(edges[:, order], k))
    return clouds.joined(pieces)


@TWINS.of("torch_cluster::knn")
def knn(
    device: torch.device,
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor],
    ptr_y: Optional[torch.Tensor],
    k: int,
    cosine: bool = False,
    num_workers: int = 1,
) -> torch.Tensor:
    version = clouds.cluster_version()
    too_far = 1e38 if version < (1, 6) else 5e4 if version == (1, 6, 0) else 1e10
    return _search(x, y, ptr_x, ptr_y, k, cosine, too_far) if k else clouds.joined([])


@TWINS.of("pyg::knn")
def pyg_knn(
    device: torch.device,
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor] = None,
    ptr_y: Optional[torch.Tensor] = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> torch.Tensor:
    return _search(x, y, ptr_x, ptr_y, k, cosine, 1e10) if k else clouds.joined([])


def _nearest(x: torch.Tensor, y: torch.Tensor, ptr_x: Any, ptr_y: Any, out: Any) -> torch.Tensor:
    """`out` holds what a point gets if nothing matches it."""
    rows, columns = _search(y, x, ptr_y, ptr_x, 1, False, 1e38, _NEAREST_THREADS)
    return out.scatter_(0, rows, columns)


@TWINS.of("torch_cluster::nearest")
def nearest(
    device: torch.device,
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor],
    ptr_y: Optional[torch.Tensor],
) -> torch.Tensor:
    return _nearest(x, y, ptr_x, ptr_y, x.new_zeros(len(x), dtype=torch.long))


@TWINS.of("pyg::nearest")
def pyg_nearest(
    device: torch.device,
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor] = None,
    ptr_y: Optional[torch.Tensor] = None,
) -> torch.Tensor:
    """With no match, pyg-lib gives the first index of the point's cloud, and not 0."""
    firsts = x.new_zeros(len(x), dtype=torch.long)
    if ptr_x is not None and ptr_y is not None:
        for start, end, first in zip(ptr_x.tolist(), ptr_x[1:].tolist(), ptr_y.tolist()):
            firsts[start:end] = first
    return _nearest(x, y, ptr_x, ptr_y, firsts)
