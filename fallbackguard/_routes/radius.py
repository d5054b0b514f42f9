"""`radius` as CUDA computes it: for each query, the lowest-numbered points in range, in order.

The CPU op keeps whichever points its k-d tree meets first. This one serves both routes.
"""

from typing import Any, Callable, Iterator, List, Optional, Tuple

import torch

from .. import _compat
from . import clouds
from .clouds import Cloud
from .registry import stand_in_for, twin_of

_OPS = ("torch_cluster::radius", "pyg::radius")
# How many pairs are compared at once: within the CPU's cache, or enough to keep a GPU busy.
_CPU_PAIRS, _GPU_PAIRS, _DISCRETE_GPU_PAIRS = 2**20, 2**22, 2**24
_MOST_HITS = 2**20  # With more than this in a tile, those past the cap are dropped unlisted.
_FEWEST_QUERIES = 128


class _Search:
    def __init__(
        self, x: torch.Tensor, y: torch.Tensor, r: float, cap: int, skip_self: Optional[bool]
    ) -> None:
        self.x, self.y, self.dtype, self.cap = clouds.widened(x), clouds.widened(y), x.dtype, cap
        self.skip_self = bool(skip_self)
        # Up to 1.5.8 the test is d <= r, in 1.5.9 d < r, and since then (and in pyg-lib) d² < r².
        self.version = clouds.cluster_version() if skip_self is None else (1, 6)
        self.limit = clouds.constant(r * r if self.version >= (1, 6) else r, self.dtype)
        squared = self.limit if self.version >= (1, 6) else self.limit**2
        self.product = clouds.Product(x, y)
        relative, absolute = clouds.rounding_error(self.dtype, x.size(1))
        self.reach = squared * (1 + relative) + absolute  # Nothing further is in range.
        self.maybe = self.reach + self.product.error
        # Past the dtype's largest number, distances overflow and so compare unlike the truth.
        squared = min(squared, 6e4 if self.dtype == torch.float16 else 1e38)
        self.sure = squared * (1 - relative) - absolute - self.product.error

    def in_range(self, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        a = self.x.index_select(0, columns).t()
        b = self.y.index_select(0, rows).t()
        distance = clouds.squared_distance(a, b, self.dtype)
        if self.version < (1, 6):
            distance = clouds.rounded(distance.double().sqrt(), self.dtype)
        return distance <= self.limit if self.version < (1, 5, 9) else distance < self.limit

    def tile(
        self, queries: torch.Tensor, points: torch.Tensor, found: Optional[torch.Tensor] = None
    ) -> torch.Tensor:
        """The edges within (clouds, m) queries and (clouds, n) points.

        `found` counts each query's earlier neighbours, and is brought up to date.
        """
        near = self.product(queries, points)
        if self.skip_self:
            near.masked_fill_(queries.unsqueeze(2) == points.unsqueeze(1), clouds.INFINITY)
        hits, width = near < self.maybe, points.size(1)
        if hits.numel() > _MOST_HITS and width > 2 * self.cap:
            if hits.sum(2, dtype=torch.int32).sum().item() > _MOST_HITS:
                self._drop_past_cap(hits, near)
        flat = hits.view(-1).nonzero().view(-1)
        doubtful = (near.view(-1).index_select(0, flat) >= self.sure).nonzero().view(-1)
        del near, hits

        local = _compat.floor_divide(flat, width)
        places = flat.sub_(local * width)
        if len(points) > 1:
            places += _compat.floor_divide(local, queries.size(1)).mul_(width)
        edges = flat.new_empty((2, len(flat)))
        torch.index_select(queries.reshape(-1), 0, local, out=edges[0])
        torch.index_select(points.reshape(-1), 0, places, out=edges[1])
        if len(doubtful):
            inside = self.in_range(*edges.index_select(1, doubtful))
            if not inside.all():
                keep = torch.ones_like(flat, dtype=torch.bool)
                keep[doubtful] = inside
                edges, local = edges[:, keep], local[keep]

        counts = clouds.occurrences(local, queries.numel())
        most = counts if found is None else counts + found
        if (found is not None or width > self.cap) and most.max().item() > self.cap:
            ranks = clouds.ranks(local, counts)
            if found is not None:
                ranks += found.index_select(0, local)
            edges = edges.index_select(1, (ranks < self.cap).nonzero().view(-1))
        if found is not None:
            found += counts
        return edges

    def _drop_past_cap(self, hits: torch.Tensor, near: torch.Tensor) -> None:
        width = hits.size(2)
        step = max(1, _MOST_HITS // width)
        for part, values in zip(hits.view(-1, width).split(step), near.view(-1, width).split(step)):
            certain = (values < self.sure).int()
            part &= certain.cumsum(1, dtype=torch.int32) - certain < self.cap

    def regions(
        self, queries: torch.Tensor, points: torch.Tensor, pairs: int
    ) -> Iterator[Tuple[torch.Tensor, torch.Tensor]]:
        """Halve the queries in space until each part, with the points near it, fits a tile."""
        parts, margin = [(queries, points)], self.reach**0.5 * (1 + 1e-9)
        while parts:
            queries, points = parts.pop()
            if len(queries) * len(points) <= pairs or len(queries) <= _FEWEST_QUERIES:
                yield queries, points
                continue
            places = self.y.index_select(0, queries).double()
            places = places.masked_fill(~(places.abs() < clouds.INFINITY), 0)  # They match nothing.
            axis = int((places.max(0)[0] - places.min(0)[0]).argmax())
            along, order = places[:, axis].sort()
            others = self.x[:, axis].index_select(0, points).double()
            for side in (slice(None, len(order) // 2), slice(len(order) // 2, None)):
                low, high = along[side][0] - margin, along[side][-1] + margin
                parts.append((queries[order[side]], points[(others >= low) & (others <= high)]))

    def big_cloud(self, cloud: Cloud, pairs: int) -> torch.Tensor:
        queries, points = (
            torch.arange(span.start, span.stop, device=self.x.device)
            for span in (cloud.queries, cloud.points)
        )
        totals = queries.new_zeros(len(self.y))
        pieces: List[torch.Tensor] = []
        for some, nearby in self.regions(queries, points, pairs):
            some = some.sort()[0]
            found = torch.zeros_like(some)
            for block in nearby.split(max(1, pairs // len(some))) if len(nearby) else ():
                pieces.append(self.tile(some.unsqueeze(0), block.unsqueeze(0), found).int())
                if found.min().item() >= self.cap:
                    break
            totals[some] = found.clamp(max=self.cap)

        # Each piece is in order, and a query's pieces come in order: deal them into place.
        cursor = totals.cumsum(0) - totals
        edges = queries.new_empty((2, int(totals.sum())))
        for piece in pieces:
            piece = piece.long()
            counts = clouds.occurrences(piece[0], len(totals))
            places = cursor.index_select(0, piece[0]) + clouds.ranks(piece[0], counts)
            edges[0].scatter_(0, places, piece[0])
            edges[1].scatter_(0, places, piece[1])
            cursor += counts
        return edges


@twin_of(*_OPS)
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
    x, y = x.detach().flatten(1), y.detach().flatten(1)
    pairs = _CPU_PAIRS if x.device.type == "cpu" else _GPU_PAIRS
    together = _DISCRETE_GPU_PAIRS if _compat.is_discrete_gpu(x.device) else pairs
    search, pieces = _Search(x, y, r, max_num_neighbors, ignore_same_index), []
    for batch in clouds.batches(clouds.clouds_of(x, y, ptr_x, ptr_y), together):
        if len(batch[0].points) * len(batch[0].queries) > together:
            pieces.append(search.big_cloud(batch[0], pairs))
        else:
            queries = clouds.padded([cloud.queries for cloud in batch], len(y), x.device)
            points = clouds.padded([cloud.points for cloud in batch], len(x), x.device)
            pieces.append(search.tile(queries, points))
    return clouds.edges(pieces, x)


@stand_in_for(*_OPS)
def on_gpu(*args: Any, **kwargs: Any) -> Callable[[], torch.Tensor]:
    return lambda: radius(*args, **kwargs)
