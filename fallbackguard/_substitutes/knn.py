"""`knn` and `nearest` as CUDA computes them, ties included.

The CPU's `knn` orders ties by its k-d tree and has no cosine form. `nearest` has no CPU op.
"""

import importlib.util
from typing import Iterator, List, Optional, Tuple

import numpy as np
import torch

from . import clouds
from .clouds import Array, Cloud
from .registry import cpu_substitute

_PAIRS = 2**19  # At most this many pairs are measured at once.
_NEAREST_THREADS = 1024  # The block of `nearest`'s kernel has this many threads.
# For smaller clouds, or with more dimensions, a k-d tree is slower than measuring every pair.
_FEWEST_TREE_PAIRS = 2**16
_MOST_TREE_DIMS = 8


def _cosine_distance(a: Array, b: Array) -> Array:
    """Return the kernel's cosine distance of points whose first axis holds the coordinates."""
    similarity: Array = clouds.dot(a, b) / (np.sqrt(clouds.dot(a, a)) * np.sqrt(clouds.dot(b, b)))
    return (1 - similarity.astype(np.float64)).astype(a.dtype)


def _unit(points: Array) -> Array:
    """Scale each point to length 1, in float64."""
    wide = points.astype(np.float64)
    scaled: Array = wide / np.linalg.norm(wide, axis=1, keepdims=True)
    return scaled


def _tiles(every: List[Cloud]) -> Iterator[Tuple[Array, Array]]:
    """Yield indices of queries (clouds, m) and of points (clouds, n) to measure at once."""
    for batch in clouds.batches(every, _PAIRS):
        points, queries = map(clouds.padded, zip(*batch))
        step = max(1, _PAIRS // points.size)
        for start in range(0, queries.shape[1], step):
            yield queries[:, start : start + step], points


class _Search:
    """A search of `xs` for the k nearest points to each of `ys`.

    Candidates are found by true distances, and the kernel's arithmetic ranks the close ones. A
    point at `too_far` or beyond is never a neighbour, and `threads` decides who wins a tie.
    """

    def __init__(
        self, xs: Array, ys: Array, k: int, cosine: bool, too_far: float, threads: int
    ) -> None:
        self.xs, self.ys = xs, ys
        self.k = k
        self.too_far = too_far
        self.threads = threads
        self.relative, self.absolute = clouds.rounding_error(xs.dtype, xs.shape[1])
        self.measure = clouds.squared_distance
        self.points, self.queries = xs, ys
        if cosine:  # Between unit vectors, the squared distance is twice the cosine distance.
            self.measure = _cosine_distance
            self.points, self.queries = _unit(xs), _unit(ys)
            self.absolute = 8 * self.relative

    def _reach(self, squared: Array, error: float = 0.0) -> Array:
        """Return the squared distance beyond which a point surely ranks after one at `squared`."""
        return squared * (1 + 3 * self.relative + 1e-14) + 3 * (self.absolute + error)

    def _nearest_of(self, edges: Array, places: Array) -> Array:
        """Keep each query's k nearest candidates, in the kernel's order.

        `edges` are sorted by query and then by point. `places` holds each point's place in its
        cloud.
        """
        distance = self.measure(self.xs[edges[1]].T, self.ys[edges[0]].T)
        # Thread t sees points t, t + threads, ..., and the lowest thread wins a tie.
        order = np.lexsort((places % self.threads, distance, edges[0]))
        order = order[distance[order] < self.xs.dtype.type(self.too_far)]
        return clouds.first_of_each(edges[:, order], self.k)

    def by_product(self, every: List[Cloud]) -> Iterator[Array]:
        """Yield the edges, tile by tile, by measuring every pair."""
        product = clouds.Product(self.points, self.queries)
        for queries, points in _tiles(every):
            near = product(queries, points)
            last = min(self.k, points.shape[1]) - 1
            near[near != near] = np.inf
            kth = np.partition(near, last, 2)[:, :, last : last + 1]
            flat = np.flatnonzero((near <= self._reach(kth, product.error)) & (near < np.inf))
            yield self._nearest_of(clouds.pairs_at(flat, queries, points), flat % points.shape[1])

    def suits_a_tree(self, every: List[Cloud]) -> bool:
        """Whether a k-d tree is at hand, is quicker here, and would give the same edges."""
        pairs = sum(len(cloud.points) * len(cloud.queries) for cloud in every)
        if pairs <= _FEWEST_TREE_PAIRS * len(every) or self.xs.shape[1] > _MOST_TREE_DIMS:
            return False
        if not all((abs(part) < 1e17).all() for part in (self.points, self.queries)):
            return False
        if self.measure is _cosine_distance and self.xs.itemsize == 2:
            return False  # The kernel's norms may overflow in half precision.
        return importlib.util.find_spec("scipy") is not None

    def _without_spare_copies(self, cloud: Cloud) -> Array:
        """Return the places in the cloud of the points that can be neighbours.

        Only k copies of a repeated point, such as padding, can win.
        """
        points = self.xs[cloud.points.start : cloud.points.stop]
        places = np.arange(len(cloud.points))
        ordered = np.sort(points[:, 0])
        if not (ordered[self.k :] == ordered[: -self.k]).any():
            return places
        order = np.lexsort((places % self.threads, *points.T))
        is_spare = (points[order[self.k :]] == points[order[: -self.k]]).all(1)
        return np.delete(places, order[self.k :][is_spare])

    @clouds.without_numpy_warnings
    def by_tree(self, cloud: Cloud) -> Array:
        """Return one cloud's edges, from the candidates that a k-d tree gives."""
        from scipy.spatial import cKDTree

        first = cloud.points.start
        kept = self._without_spare_copies(cloud)
        size = len(kept)
        tree = cKDTree(self.points[first + kept], balanced_tree=False)
        rows = np.arange(cloud.queries.start, cloud.queries.stop)
        wanted = min(self.k, size)
        found = np.full((len(rows), wanted), -1)
        count = min(wanted + 1, size)
        while len(rows):  # A query whose last candidates tie is asked again, for more.
            step = max(1, _PAIRS // count)
            again = []
            for at in range(0, len(rows), step):
                some = rows[at : at + step]
                gaps, near = (a.reshape(-1, count) for a in tree.query(self.queries[some], count))
                gaps = gaps * gaps
                near = kept.take(near)
                reach = self._reach(gaps)
                has_no_ties = (gaps[:, 1:] > reach[:, :-1]).all(1)
                is_in_range = reach[:, -1] < min(self.too_far, 6e4)  # Half overflows at 65504.
                is_sure = has_no_ties & is_in_range
                found[some[is_sure] - cloud.queries.start] = near[is_sure, :wanted] + first
                has_all = (gaps[:, -1] > reach[:, wanted - 1]) | (count == size)
                again.append(some[~has_all & ~is_sure])
                close = has_all & ~is_sure
                if close.any():
                    places = np.sort(near[close], 1).reshape(-1)
                    queries, points = self._nearest_of(
                        np.stack([some[close].repeat(count), places + first]), places
                    )
                    ranks = np.arange(len(queries)) - queries.searchsorted(queries)
                    found[queries - cloud.queries.start, ranks] = points
            rows = np.concatenate(again)
            count = min(2 * count, size)
        queries = np.arange(cloud.queries.start, cloud.queries.stop).repeat(wanted)
        edges = np.stack([queries, found.reshape(-1)])
        return edges if found.min() >= 0 else edges.compress(edges[1] >= 0, 1)


@clouds.without_numpy_warnings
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
    """Return the (query, point) edges from each row of y to its k nearest rows of x."""
    every = clouds.clouds_of(x, y, ptr_x, ptr_y)
    search = _Search(clouds.points_of(x), clouds.points_of(y), k, cosine, too_far, threads)
    if search.suits_a_tree(every):
        return clouds.joined(clouds.in_threads(search.by_tree, every))
    return clouds.joined(list(search.by_product(every)))


@cpu_substitute("torch_cluster::knn")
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
    """Search as the installed torch_cluster does. Its versions differ in how far they look."""
    if not k:
        return clouds.joined([])
    version = clouds.cluster_version()
    if version < (1, 6):
        too_far = 1e38
    elif version == (1, 6, 0):
        too_far = 5e4
    else:
        too_far = 1e10
    return _search(x, y, ptr_x, ptr_y, k, cosine, too_far)


@cpu_substitute("pyg::knn")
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
    """Search as pyg-lib does."""
    if not k:
        return clouds.joined([])
    return _search(x, y, ptr_x, ptr_y, k, cosine, 1e10)


def _nearest(
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor],
    ptr_y: Optional[torch.Tensor],
    out: torch.Tensor,
) -> torch.Tensor:
    """Write to `out` the nearest row of y for each row of x. With no match, `out` is kept."""
    rows, columns = _search(y, x, ptr_y, ptr_x, 1, False, 1e38, _NEAREST_THREADS)
    return out.scatter_(0, rows, columns)


@cpu_substitute("torch_cluster::nearest")
def nearest(
    device: torch.device,
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor],
    ptr_y: Optional[torch.Tensor],
) -> torch.Tensor:
    """Return the nearest row of y for each row of x, or 0 if there is none."""
    return _nearest(x, y, ptr_x, ptr_y, x.new_zeros(len(x), dtype=torch.long))


@cpu_substitute("pyg::nearest")
def pyg_nearest(
    device: torch.device,
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor] = None,
    ptr_y: Optional[torch.Tensor] = None,
) -> torch.Tensor:
    """Return the nearest row of y for each row of x, or with no match its cloud's first row."""
    firsts = x.new_zeros(len(x), dtype=torch.long)
    if ptr_x is not None and ptr_y is not None:
        for start, end, first in zip(ptr_x.tolist(), ptr_x[1:].tolist(), ptr_y.tolist()):
            firsts[start:end] = first
    return _nearest(x, y, ptr_x, ptr_y, firsts)
