"""`radius` as CUDA computes it: for each query, the lowest-numbered points in range, in order.

The op's own CPU kernel keeps whichever points its k-d tree meets first. The CPU substitute narrows
the field with true distances. The GPU substitute does the kernel's arithmetic for every pair.
"""

import functools
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch

from .._compat.devices import is_discrete_gpu
from . import clouds
from .clouds import Array, Cloud
from .registry import cpu_substitute, gpu_substitute

OPS = ("torch_cluster::radius", "pyg::radius")
_PAIRS = 2**19  # At most this many pairs are compared at once.
_FEWEST_QUERIES = 128  # A region with so few queries is not halved again.
# A Tile takes indices (clouds, m) and (clouds, n), and returns their edges, in order and capped.
Tile = Callable[[Array, Array], Array]

# The GPU substitute's dtypes and limits.
_DTYPES: Dict[torch.dtype, "np.dtype[Any]"] = {
    torch.float16: np.dtype(np.float16),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
_TILE_BYTES = 2**26  # A tile holds this many bytes of distances.
_SMALL_TILE_BYTES = 2**24  # A big cloud, or a GPU that shares its memory, gets smaller tiles.
_MOST_HITS = 2**20  # At most this many pairs in range are listed at once.
_FEWEST_QUERIES_ON_GPU = 4096  # A region with so few queries is not halved again.


class Rule(NamedTuple):
    """A pair is in range if the kernel's squared distance is under `limit`.

    A pair whose true squared distance is under `sure` is in range, and one over `maybe` is not.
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
@clouds.without_numpy_warnings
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
@clouds.without_numpy_warnings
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

    @clouds.without_numpy_warnings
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


class Rows(NamedTuple):
    """Some rows of x or of y, padded to one length for each cloud."""

    indices: torch.Tensor  # The shape is (clouds, n).
    coordinates: torch.Tensor  # The shape is (clouds, n, dims).


@functools.lru_cache(maxsize=None)
def _addcmul_is_fused(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `addcmul_` rounds once, as the kernel does. That is up to torch's compiler."""
    small = 2.0 ** (-13 if dtype == torch.float32 else -28)
    factor = torch.full((64,), 1 + small, dtype=dtype, device=device)
    return bool((torch.full_like(factor, -1 - 2 * small).addcmul_(factor, factor) != 0).all())


def _squared_distances(queries: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """Return the (clouds, m, n) squared distances, with the kernel's roundings."""
    total: Optional[torch.Tensor] = None
    for a, b in zip(queries.unsqueeze(2).unbind(3), points.unsqueeze(1).unbind(3)):
        gap = a - b
        if total is None:
            total = gap.mul_(gap)
        elif gap.dtype == torch.float16:
            total += gap.mul_(gap)
        elif _addcmul_is_fused(gap.device, gap.dtype):
            total.addcmul_(gap, gap)
        else:
            for part, more in zip(total.view(-1).split(2**20), gap.view(-1).split(2**20)):
                part.copy_(more.double().pow_(2).add_(part.double()))
        del gap  # The next gap can then reuse the memory.
    assert total is not None
    return total


def _gathered(table: torch.Tensor, index: Array) -> Rows:
    """Return the table's rows at `index`. A filler, -1, gets NaN, which is in no range."""
    places = torch.from_numpy(np.ascontiguousarray(index)).to(table.device)
    rows = table[places]
    if index.min() < 0:
        rows.masked_fill_((places < 0).unsqueeze(2), float("nan"))
    return Rows(places, rows)


def _rows(table: torch.Tensor, spans: Sequence[range]) -> Rows:
    """Return the table's rows in these spans, without a copy if the spans are regular."""
    if not clouds.is_regular(spans):
        return _gathered(table, clouds.padded(spans))
    first, last = spans[0].start, spans[-1].stop
    shape = (len(spans), len(spans[0]))
    part = table if last - first == table.size(0) else table[first:last]
    return Rows(
        torch.arange(first, last, device=table.device).view(shape), part.reshape(*shape, -1)
    )


def _listed(
    hits: torch.Tensor, queries: torch.Tensor, points: torch.Tensor, cap: Optional[int]
) -> torch.Tensor:
    """Turn a (clouds, m, n) mask into edges, and keep at most `cap` for each query."""
    cloud, query, point = hits.nonzero().unbind(1)
    rows = queries.take(query.add(cloud, alpha=hits.size(1)))
    edges = torch.stack([rows, points.take(point.add(cloud, alpha=hits.size(2)))])
    if cap is None or rows.size(0) <= cap:
        return edges
    # An edge is past the cap if the one `cap` places before it has the same query.
    within = rows[cap:] != rows[: rows.size(0) - cap]
    return torch.cat([edges[:, :cap], edges[:, cap:].index_select(1, within.nonzero().view(-1))], 1)


def _tile(
    queries: Rows, points: Rows, limit: float, cap: int, skip_self: Optional[bool]
) -> torch.Tensor:
    """Return the edges between these queries and points, in order and within the cap."""
    hits = _squared_distances(queries.coordinates, points.coordinates) < limit
    rows, columns = queries.indices, points.indices
    if skip_self:
        hits &= rows.unsqueeze(2) != columns.unsqueeze(1)
    count, height, width = hits.shape
    most = width  # No query has more hits than this.
    if width > cap:
        most = int(hits.sum(2, dtype=torch.int32).max())
    limited = cap if most > cap else None
    step = max(1, _MOST_HITS // max(1, most))  # So many queries are listed at a time.
    if step >= count * height:
        return _listed(hits, rows, columns, limited)
    whole = max(1, step // height)  # A step covers so many clouds.
    parts = [
        (slice(cloud, cloud + whole), slice(query, query + step))
        for cloud in range(0, count, whole)
        for query in range(0, height, step)
    ]
    return torch.cat([_listed(hits[p], rows[p], columns[p[0]], limited) for p in parts], 1)


def _accepts(x: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether x is a float matrix of (points, coordinates)."""
    return x.dim() == 2 and x.size(1) > 0 and x.dtype in _DTYPES


@gpu_substitute(*OPS, accepts=_accepts)
def on_gpu(
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor],
    ptr_y: Optional[torch.Tensor],
    r: float,
    max_num_neighbors: int,
    num_workers: int = 1,
    ignore_same_index: Optional[bool] = None,
) -> torch.Tensor:
    """Search the clouds in tiles that are small enough for the GPU's memory."""
    if x.dtype == torch.float64 and not _addcmul_is_fused(x.device, x.dtype):
        raise NotImplementedError("there is no wider dtype to round once in")
    if x.requires_grad or y.requires_grad:
        x, y = x.detach(), y.detach()
    rule = rule_for(r, _DTYPES[x.dtype], x.size(1), ignore_same_index)
    limit = float(rule.limit)
    cap = max_num_neighbors
    small = _SMALL_TILE_BYTES // max(4, x.element_size())
    pairs = small
    if is_discrete_gpu(x.device):
        pairs = small * _TILE_BYTES // _SMALL_TILE_BYTES

    def tile(queries: Array, points: Array) -> Array:
        return (
            _tile(_gathered(y, queries), _gathered(x, points), limit, cap, ignore_same_index)
            .cpu()
            .numpy()
        )

    pieces: List[torch.Tensor] = []
    for batch in clouds.batches(clouds.clouds_of(x, y, ptr_x, ptr_y), pairs):
        points, queries = zip(*batch)
        if len(points[0]) * len(queries[0]) > pairs:  # The CPU divides the work, and collects it.
            arrays = (x.cpu().numpy(), y.cpu().numpy())
            edges = big_cloud(*arrays, batch[0], rule, cap, tile, small, _FEWEST_QUERIES_ON_GPU)
            pieces.append(torch.from_numpy(edges).to(x.device))
        else:
            pieces.append(_tile(_rows(y, queries), _rows(x, points), limit, cap, ignore_same_index))
    if not pieces:
        return x.new_empty((2, 0), dtype=torch.long)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
