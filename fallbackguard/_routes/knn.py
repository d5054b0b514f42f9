"""`knn` and `nearest` as CUDA computes them, ties included.

The CPU's `knn` orders ties by its k-d tree and has no cosine form. `nearest` has no CPU op.
"""

from typing import Iterator, Optional, Tuple

import torch

from . import clouds
from .registry import twin_of

_PAIRS = 2**20
_NEAREST_THREADS = 1024


def _cosine_distance(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    a_norm, b_norm = (
        clouds.rounded(clouds.dot(v, v, dtype).double().sqrt(), dtype) for v in (a, b)
    )
    similarity = clouds.dot(a, b, dtype) / clouds.rounded(a_norm * b_norm, dtype)
    return clouds.rounded(1 - clouds.rounded(similarity, dtype).double(), dtype)


def _tiles(
    x: torch.Tensor, y: torch.Tensor, ptr_x: Optional[torch.Tensor], ptr_y: Optional[torch.Tensor]
) -> Iterator[Tuple[torch.Tensor, torch.Tensor]]:
    for batch in clouds.batches(clouds.clouds_of(x, y, ptr_x, ptr_y), _PAIRS):
        queries = clouds.padded([cloud.queries for cloud in batch], len(y), x.device)
        points = clouds.padded([cloud.points for cloud in batch], len(x), x.device)
        for some in queries.split(max(1, _PAIRS // points.numel()), 1):
            yield some, points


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
    dtype = x.dtype
    x, y = (clouds.widened(points.detach().flatten(1)) for points in (x, y))
    relative, absolute = clouds.rounding_error(dtype, x.size(1))
    if cosine:  # Between unit vectors, the squared distance is twice the cosine distance.
        product = clouds.Product(
            *(v.double() / v.double().norm(dim=1, keepdim=True) for v in (x, y))
        )
        absolute = 8 * relative
    else:
        product = clouds.Product(x, y)
    measure = _cosine_distance if cosine else clouds.squared_distance
    pieces = []
    for queries, points in _tiles(x, y, ptr_x, ptr_y):
        near = product(queries, points)
        near.masked_fill_(near != near, clouds.INFINITY)
        kth = near.topk(min(k, points.size(1)), 2, largest=False)[0][:, :, -1:]
        reach = kth * (1 + 3 * relative) + 3 * (absolute + product.error)
        cloud, query, place = ((near <= reach) & (near < clouds.INFINITY)).nonzero().unbind(1)
        rows, columns = queries[cloud, query], points[cloud, place]
        distance = measure(x[columns].t(), y[rows].t(), dtype)
        keep = (distance < clouds.constant(too_far, dtype)).nonzero().view(-1)
        if not len(keep):
            continue
        local = (cloud * queries.size(1) + query)[keep]
        place, width = place[keep], points.size(1)
        if threads:  # Thread t sees points t, t + threads, ..., and the lowest thread wins a tie.
            place, width = place % threads * width + place, threads * width
        levels, level = torch.unique(distance[keep], sorted=True, return_inverse=True)
        order = ((local * len(levels) + level) * width + place).argsort()
        order = order[clouds.ranks(local, clouds.occurrences(local, queries.numel())) < k]
        pieces.append(torch.stack([rows, columns])[:, keep[order]])
    return clouds.edges(pieces, x).contiguous()


@twin_of("torch_cluster::knn", "pyg::knn")
def knn(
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
    return _search(x, y, ptr_x, ptr_y, k, cosine, too_far) if k else clouds.edges([], x)


@twin_of("torch_cluster::nearest", "pyg::nearest")
def nearest(
    x: torch.Tensor, y: torch.Tensor, ptr_x: Optional[torch.Tensor], ptr_y: Optional[torch.Tensor]
) -> torch.Tensor:
    rows, columns = _search(y, x, ptr_y, ptr_x, 1, False, 1e38, _NEAREST_THREADS)
    return columns.new_zeros(len(x)).scatter_(0, rows, columns)
