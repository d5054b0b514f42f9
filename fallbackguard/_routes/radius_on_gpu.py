"""The stand-in for `radius`. Plain tensor ops find the pairs; the CPU settles those on the edge."""

from typing import Any, Callable, Optional

import numpy as np
import torch

from .. import _compat
from . import clouds, radius
from .clouds import Array
from .registry import stand_in_for

_DTYPES = {torch.float16: np.float16, torch.float32: np.float32, torch.float64: np.float64}
# Bytes of distances at once. A big cloud, and any work on a GPU that shares its memory, gets less.
_TILE_BYTES, _SMALL_TILE_BYTES = 2**26, 2**24
_MOST_HITS = 2**20  # Listed at once.
_FEWEST_QUERIES = 4096


class _Search:
    def __init__(
        self, x: torch.Tensor, y: torch.Tensor, r: float, cap: int, skip_self: Optional[bool]
    ) -> None:
        self.x, self.y, self.cap, self.skip_self = x, y, cap, skip_self
        self.rule = radius.Rule(r, _DTYPES[x.dtype], x.size(1), skip_self is not None)
        work = torch.float32 if x.dtype == torch.float16 else x.dtype
        # Our distances round too, though no worse than the kernel's.
        relative, absolute = clouds.rounding_error(_DTYPES[work], x.size(1))
        self.maybe = min(self.rule.maybe * (1 + relative) + absolute, torch.finfo(work).max)
        self.sure = self.rule.sure * (1 - relative) - absolute
        filler = x.new_full((1, x.size(1)), float("nan"))  # At index -1.
        self.points, self.queries = (torch.cat([part, filler]).to(work).t() for part in (x, y))

    def _upload(self, index: Array) -> torch.Tensor:
        first, size = int(index[0, 0]), index.size
        if np.array_equal(index.reshape(-1), np.arange(first, first + size)):
            return torch.arange(first, first + size, device=self.x.device).view(index.shape)
        return torch.from_numpy(np.ascontiguousarray(index)).to(self.x.device)

    def tile(self, query_index: Array, point_index: Array) -> torch.Tensor:
        queries, points = self._upload(query_index), self._upload(point_index)
        rows, columns = self.queries[:, queries].unsqueeze(3), self.points[:, points].unsqueeze(2)
        near = None
        for a, b in zip(rows.unbind(), columns.unbind()):
            gap = a - b
            near = gap.mul_(gap) if near is None else near.addcmul_(gap, gap)
            del gap
        assert near is not None
        hits = near <= self.maybe
        if self.skip_self:
            hits &= queries.unsqueeze(2) != points.unsqueeze(1)
        if hits.numel() <= _MOST_HITS or hits.sum(dtype=torch.int32).item() <= _MOST_HITS:
            return self._edges(near, hits, queries, points)

        step = max(1, _MOST_HITS // hits.size(2))  # Queries, whether of one cloud or of several.
        whole = max(1, step // hits.size(1))
        parts = [
            (slice(cloud, cloud + whole), slice(query, query + step))
            for cloud in range(0, hits.size(0), whole)
            for query in range(0, hits.size(1), step)
        ]
        return torch.cat(
            [self._edges(near[p], hits[p], queries[p], points[p[0]]) for p in parts], 1
        )

    def _edges(self, near: Any, hits: Any, queries: Any, points: Any) -> torch.Tensor:
        cloud, query, point = hits.nonzero().unbind(1)
        edges = torch.stack([queries[cloud, query], points[cloud, point]])
        doubtful = (near[cloud, query, point] >= self.sure).nonzero().view(-1)
        if doubtful.numel():
            rows, columns = edges[:, doubtful].unbind()
            passes = self.rule.passes(*torch.stack([self.x[columns], self.y[rows]]).cpu().numpy())
            if not passes.all():
                keep = torch.ones_like(cloud, dtype=torch.bool)
                keep[doubtful] = torch.from_numpy(passes).to(keep.device)
                edges = edges[:, keep]
        if hits.size(2) <= self.cap or edges.size(1) <= self.cap:
            return edges
        # An edge is past the cap if the one `cap` places before it has the same query.
        rows = edges[0]
        within = rows[self.cap :] != rows[: rows.size(0) - self.cap]
        return torch.cat([edges[:, : self.cap], edges[:, self.cap :][:, within]], 1)


@clouds.quietly
def _radius(
    x: torch.Tensor,
    y: torch.Tensor,
    ptr_x: Optional[torch.Tensor],
    ptr_y: Optional[torch.Tensor],
    r: float,
    max_num_neighbors: int,
    num_workers: int = 1,
    ignore_same_index: Optional[bool] = None,
) -> torch.Tensor:
    x, y, cap = x.detach(), y.detach(), max_num_neighbors
    every, search = clouds.clouds_of(x, y, ptr_x, ptr_y), _Search(x, y, r, cap, ignore_same_index)
    small = _SMALL_TILE_BYTES // search.points.element_size()
    pairs = small * _TILE_BYTES // _SMALL_TILE_BYTES if _compat.is_discrete_gpu(x.device) else small

    def tile(queries: Array, points: Array) -> Array:
        return search.tile(queries, points).cpu().numpy()

    pieces = []
    for batch in clouds.batches(every, pairs):
        points, queries = zip(*batch)
        if len(points[0]) * len(queries[0]) > pairs:
            xs, ys = x.cpu().numpy(), y.cpu().numpy()
            edges = radius.big_cloud(
                xs, ys, batch[0], search.rule, cap, tile, small, _FEWEST_QUERIES
            )
            pieces.append(torch.from_numpy(edges).to(x.device))
        else:
            pieces.append(search.tile(clouds.padded(queries), clouds.padded(points)))
    if not pieces:
        return x.new_empty((2, 0), dtype=torch.long)
    return pieces[0].contiguous() if len(pieces) == 1 else torch.cat(pieces, 1)


@stand_in_for(*radius.OPS)
def on_gpu(x: torch.Tensor, *args: Any, **kwargs: Any) -> Optional[Callable[[], torch.Tensor]]:
    usable = x.dim() == 2 and x.size(1) and x.dtype in _DTYPES
    return (lambda: _radius(x, *args, **kwargs)) if usable else None
