"""`knn` and `nearest` as CUDA computes them, ties included.

The CPU's `knn` orders ties by its k-d tree and has no cosine form. `nearest` has no CPU op.
"""

import importlib.util
from typing import Any, Iterator, List, Optional, Tuple

import numpy as np
import torch

from . import clouds
from .clouds import Array, Cloud
from .registry import TWINS

_PAIRS = 2**19
_NEAREST_THREADS = 1024
# For smaller clouds, or with more dimensions, a k-d tree is slower than measuring every pair.
_FEWEST_TREE_PAIRS, _MOST_TREE_DIMS = 2**16, 8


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


class _Search:
    """Candidates are found by true distances, and the kernel's arithmetic settles close ones."""

    def __init__(
        self, xs: Array, ys: Array, k: int, cosine: bool, too_far: float, threads: int
    ) -> None:
        self.xs, self.ys, self.k, self.too_far, self.threads = xs, ys, k, too_far, threads
        self.relative, self.absolute = clouds.rounding_error(xs.dtype, xs.shape[1])
        self.measure, self.points, self.queries = clouds.squared_distance, xs, ys
        if cosine:  # Between unit vectors, the squared distance is twice the cosine distance.
            self.measure, self.points, self.queries = _cosine_distance, _unit(xs), _unit(ys)
            self.absolute = 8 * self.relative

    def _reach(self, squared: Array, error: float = 0.0) -> Array:
        """A point that is farther than this is sure to be ranked after one at `squared`."""
        return squared * (1 + 3 * self.relative + 1e-14) + 3 * (self.absolute + error)

    def _settle(self, edges: Array, places: Array) -> Array:
        """`edges` come by query and then by point, and `places` are the points' in their cloud."""
        distance = self.measure(self.xs[edges[1]].T, self.ys[edges[0]].T)
        # Thread t sees points t, t + threads, ..., and the lowest thread wins a tie.
        order = np.lexsort((places % self.threads, distance, edges[0]))
        order = order[distance[order] < self.xs.dtype.type(self.too_far)]
        return clouds.first_of_each(edges[:, order], self.k)

    def by_product(self, every: List[Cloud]) -> Iterator[Array]:
        product = clouds.Product(self.points, self.queries)
        for queries, points in _tiles(every):
            near, last = product(queries, points), min(self.k, points.shape[1]) - 1
            near[near != near] = np.inf
            kth = np.partition(near, last, 2)[:, :, last : last + 1]
            flat = np.flatnonzero((near <= self._reach(kth, product.error)) & (near < np.inf))
            yield self._settle(clouds.pairs_at(flat, queries, points), flat % points.shape[1])

    def suits_a_tree(self, every: List[Cloud]) -> bool:
        pairs = sum(len(cloud.points) * len(cloud.queries) for cloud in every)
        is_large = pairs > _FEWEST_TREE_PAIRS * len(every) and self.xs.shape[1] <= _MOST_TREE_DIMS
        is_tame = is_large and all((abs(part) < 1e17).all() for part in (self.points, self.queries))
        may_overflow = self.measure is _cosine_distance and self.xs.itemsize == 2
        return is_tame and not may_overflow and importlib.util.find_spec("scipy") is not None

    def _without_spare_copies(self, cloud: Cloud) -> Array:
        """Places in the cloud. Only k copies of a repeated point, such as padding, can win."""
        points, places = (
            self.xs[cloud.points.start : cloud.points.stop],
            np.arange(len(cloud.points)),
        )
        ordered = np.sort(points[:, 0])
        if not (ordered[self.k :] == ordered[: -self.k]).any():
            return places
        order = np.lexsort((places % self.threads, *points.T))
        is_spare = (points[order[self.k :]] == points[order[: -self.k]]).all(1)
        return np.delete(places, order[self.k :][is_spare])

    @clouds.quietly
    def by_tree(self, cloud: Cloud) -> Array:
        from scipy.spatial import cKDTree

        first, kept = cloud.points.start, self._without_spare_copies(cloud)
        tree, size = cKDTree(self.points[first + kept], balanced_tree=False), len(kept)
        rows, wanted = np.arange(cloud.queries.start, cloud.queries.stop), min(self.k, size)
        found = np.full((len(rows), wanted), -1)
        count = min(wanted + 1, size)
        while len(rows):  # A query whose last candidates tie is asked again, for more.
            step, again = max(1, _PAIRS // count), []
            for some in (rows[at : at + step] for at in range(0, len(rows), step)):
                gaps, near = (a.reshape(-1, count) for a in tree.query(self.queries[some], count))
                gaps, near = gaps * gaps, kept.take(near)
                reach = self._reach(gaps)
                is_sure = (gaps[:, 1:] > reach[:, :-1]).all(1) & (
                    reach[:, -1] < min(self.too_far, 6e4)
                )
                found[some[is_sure] - cloud.queries.start] = near[is_sure, :wanted] + first
                has_all = (gaps[:, -1] > reach[:, wanted - 1]) | (count == size)
                again.append(some[~has_all & ~is_sure])
                close = has_all & ~is_sure
                if close.any():
                    places = np.sort(near[close], 1).reshape(-1)
                    queries, points = self._settle(
                        np.stack([some[close].repeat(count), places + first]), places
                    )
                    ranks = np.arange(len(queries)) - queries.searchsorted(queries)
                    found[queries - cloud.queries.start, ranks] = points
            rows, count = np.concatenate(again), min(2 * count, size)
        queries = np.arange(cloud.queries.start, cloud.queries.stop).repeat(wanted)
        edges = np.stack([queries, found.reshape(-1)])
        return edges if found.min() >= 0 else edges.compress(edges[1] >= 0, 1)


@clouds.quietly
def _search(
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor],
    ptr_y: Optional[torch.Tensor],
    k: int,
    cosine: bool,
    too_far: float,
    threads: int = 1,
) -> torch.Tensor:
    every = clouds.clouds_of(x, y, ptr_x, ptr_y)
    search = _Search(clouds.points_of(x), clouds.points_of(y), k, cosine, too_far, threads)
    if search.suits_a_tree(every):
        return clouds.joined(clouds.in_threads(search.by_tree, every))
    return clouds.joined(list(search.by_product(every)))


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
