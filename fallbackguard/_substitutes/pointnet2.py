"""CPU and GPU substitutes for pointnet2_ops, with its kernels' roundings and ties.

Points are (batch, n, 3) and features are (batch, channels, n), in float32.
"""

import math
from typing import List

import torch
from torch import Tensor

from .registry import in_plain_ops, pieces

_plain = in_plain_ops("pointnet2_ops")


def _squared_length(vectors: Tensor) -> Tensor:
    """Return x² + y² + z² of vectors whose first axis holds the coordinates.

    The roundings are nvcc's: it rounds y², then adds x² and z² with one rounding each.
    """
    squares = vectors.double().pow_(2)
    total = squares[1].float()
    for axis in (0, 2):
        total = (squares[axis] + total.double()).float()
    return total


def _squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """Return the squared distance of every pair, as (batch, queries, points)."""
    queries, points = queries.permute(2, 0, 1).contiguous(), points.permute(2, 0, 1).contiguous()
    return _squared_length(queries.unsqueeze(3) - points.unsqueeze(2))


def _first(chosen: Tensor, places: Tensor) -> Tensor:
    """Return the first chosen place of each row. Old torch's `argmax` may pick any of a tie."""
    return places.expand_as(chosen).masked_fill(~chosen, len(places) - 1).min(-1, keepdim=True)[0]


def _sampling_order(count: int) -> List[int]:
    """List the points in the order in which they win ties.

    The kernel merges its threads' picks in a tree, which ranks a thread by its reversed bits.
    """
    bits = min(9, int(math.log(count) / math.log(2.0)))
    rank = [int(f"{thread:0{bits}b}"[::-1], 2) for thread in range(2**bits)]
    return sorted(range(count), key=lambda point: rank[point % 2**bits])


@_plain
def furthest_point_sampling(points: Tensor, count: int) -> Tensor:
    """Pick `count` points of each cloud, each the farthest from those picked before it."""
    if not points.numel():
        return points.new_zeros((len(points), count), dtype=torch.int32)
    order = torch.tensor(_sampling_order(points.size(1)), device=points.device)
    places = torch.arange(len(order), device=points.device)
    coordinates = points[:, order].permute(2, 0, 1).contiguous()
    # The kernel takes a point near the origin for padding, and never picks it.
    is_padding = _squared_length(coordinates).double() <= 1e-3
    nearest = points.new_full(is_padding.shape, 1e10).masked_fill_(is_padding, -1)
    picks = [order.new_zeros(len(points), 1)]
    for _ in range(count - 1):
        latest = coordinates.gather(2, picks[-1].expand(3, -1, -1))
        distances = _squared_length(coordinates - latest)
        nearest = torch.where(distances < nearest, distances, nearest)
        picks.append(_first(nearest == nearest.max(1, keepdim=True)[0], places))
    return order[torch.cat(picks, 1)[:, :count]].int()


@_plain
def ball_query(queries: Tensor, points: Tensor, radius: float, count: int) -> Tensor:
    """Return the first `count` points in range of each query.

    Spare places repeat the first point, or hold 0 if no point is in range.
    """
    batch, size = points.shape[:2]
    out = points.new_zeros((batch, queries.size(1), count), dtype=torch.int32)
    limit = torch.tensor(radius, dtype=torch.float32, device="cpu").pow(2).item()
    places = torch.arange(size, device=points.device)
    if not size or not count:
        return out
    for some in pieces(queries.size(1), 4 * batch * size):
        inside = _squared_distances(queries[:, some], points) < limit
        # Rank 0 takes the points out of range, and rank count + 1 the surplus. Both are cut off.
        ranks = inside.long().cumsum(2).mul_(inside.long()).clamp_(max=count + 1)
        found = places.new_full((*ranks.shape[:2], count + 2), -1)
        found = found.scatter_(2, ranks, places.expand_as(ranks))[:, :, 1:-1]
        out[:, some] = torch.where(found < 0, found[:, :, :1].clamp(min=0), found)
    return out


@_plain
def three_nn(queries: Tensor, points: Tensor) -> List[Tensor]:
    """Return the squared distances and the indices of each query's three nearest points."""
    batch, size = points.shape[:2]
    squares = queries.new_full((batch, queries.size(1), 3), math.inf)
    nearest = queries.new_zeros(squares.shape, dtype=torch.int32)
    places = torch.arange(size, device=points.device)
    if not size:
        return [squares, nearest]
    for some in pieces(queries.size(1), 4 * batch * size):
        distances = _squared_distances(queries[:, some], points)
        distances.masked_fill_(distances != distances, math.inf)
        for rank in range(3):
            least = distances.min(2, keepdim=True)[0]
            pick = _first(distances == least, places)
            squares[:, some, rank] = least[:, :, 0]
            nearest[:, some, rank] = pick[:, :, 0]
            distances.scatter_(2, pick, math.inf)
    return [squares, nearest]


def _for_each_channel(index: Tensor, like: Tensor) -> Tensor:
    """Flatten each cloud's index, and repeat it for every channel of `like`."""
    return index.flatten(1).long().unsqueeze(1).expand(-1, like.size(1), -1)


@_plain
def gather_points(features: Tensor, index: Tensor) -> Tensor:
    """Return the features of the indexed points, as (batch, channels, *index.shape[1:])."""
    picked = features.gather(2, _for_each_channel(index, features))
    return picked.view(*features.shape[:2], *index.shape[1:])


@_plain
def gather_points_grad(gradient: Tensor, index: Tensor, size: int) -> Tensor:
    out = gradient.new_zeros((*gradient.shape[:2], size))
    return out.scatter_add_(2, _for_each_channel(index, gradient), gradient.flatten(2))


@_plain
def group_points(features: Tensor, index: Tensor) -> Tensor:
    return gather_points(features, index)


@_plain
def group_points_grad(gradient: Tensor, index: Tensor, size: int) -> Tensor:
    return gather_points_grad(gradient, index, size)


@_plain
def three_interpolate(features: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of three points' features for each row of the index."""
    return gather_points(features, index).mul_(weights.unsqueeze(1)).sum(3)


@_plain
def three_interpolate_grad(gradient: Tensor, index: Tensor, weights: Tensor, size: int) -> Tensor:
    return gather_points_grad(gradient.unsqueeze(3) * weights.unsqueeze(1), index, size)
