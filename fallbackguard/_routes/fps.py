"""Farthest point sampling as CUDA does it: the same random starts, roundings and ties.

The CPU op draws its starts from libc's `rand()`, which no torch seed reaches.
"""

from typing import Any, List

import torch

from .. import _compat
from .._state import thread
from . import clouds
from .clouds import Cloud
from .registry import twin_of

_THREADS = 256
_POINTS = 2**18  # Clouds advance together, up to this many points.
_TABLE_PAIRS = 2**18  # Below this, all distances at once cost less than one row at each step.


def _sample(src: torch.Tensor, batch: List[Cloud], starts: List[int], far: float) -> torch.Tensor:
    """Each cloud's picks. A cloud's `queries` are its places in the output."""
    dtype, steps = src.dtype, max(len(cloud.queries) for cloud in batch)
    index = clouds.padded([cloud.points for cloud in batch], -1, src.device)
    width = index.size(1)
    # Thread t sees points t, t + 256, ..., and the lowest thread wins a tie: lay them out so.
    places = torch.arange(width, device=src.device)
    order = (places % _THREADS * width + places).argsort()
    index = index[:, order]
    points = clouds.widened(src)[index].permute(2, 0, 1).contiguous()
    best = points.new_full(index.shape, far).masked_fill_(index < 0, -1)
    each = torch.arange(len(batch), device=src.device)
    clean = bool((points.abs() < clouds.INFINITY).all())

    def distances(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        found = clouds.squared_distance(a, b, dtype)
        return found if clean else found.masked_fill_(found != found, far)  # CUDA's min skips NaN.

    table = None
    if index.numel() * width <= _TABLE_PAIRS:
        table = distances(points.unsqueeze(3), points.unsqueeze(2)).view(-1, width)
    flat, firsts = points.view(len(points), -1), each * width
    picks = [order.argsort()[torch.tensor(starts, device=src.device)]]
    for _ in range(steps - 1):
        last = picks[-1] + firsts
        if table is None:
            latest = distances(flat.index_select(1, last).unsqueeze(2), points)
        else:
            latest = table.index_select(0, last)
        best = torch.min(best, latest)
        picks.append(_compat.first_argmax(best))
    wanted = clouds.padded([cloud.queries for cloud in batch], -1, src.device) >= 0
    return index.gather(1, torch.stack(picks, 1))[wanted]


def _fps(
    src: torch.Tensor, ptr: torch.Tensor, ratio: Any, random: bool, far: float, by: Any
) -> Any:
    """`by` is the dtype in which the kernel scales the clouds' sizes."""
    src = src.detach().reshape(len(src), -1)
    sizes = clouds.rounded(ptr[1:] - ptr[:-1], by)
    if isinstance(ratio, torch.Tensor):
        ratio = clouds.widened(ratio.to(by) if ratio.dim() == 0 else ratio)
    counts = clouds.rounded(sizes * ratio, by).ceil().long()
    starts = torch.zeros_like(counts)
    if random:
        draws = _compat.functions.rand(len(sizes), dtype=src.dtype, device=thread.rerun)
        product = src.dtype if src.element_size() > sizes.to(by).element_size() else by
        scaled = draws.to(_compat.CPU).double() * sizes.double()
        starts = clouds.rounded(scaled, product).long()

    ends, bounds = [0] + counts.cumsum(0).tolist(), ptr.tolist()
    every = [Cloud(range(*bounds[i : i + 2]), range(*ends[i : i + 2])) for i in range(len(sizes))]
    first = {
        c: min(start, len(c.points) - 1) for c, start in zip(every, starts.tolist()) if c.queries
    }
    step = max(1, _POINTS // max([1] + [len(cloud.points) for cloud in first]))
    wanted, far = list(first), clouds.constant(far, src.dtype)
    batches = (wanted[at : at + step] for at in range(0, len(wanted), step))
    picks = [_sample(src, batch, [first[cloud] for cloud in batch], far) for batch in batches]
    return torch.cat(picks) if picks else ptr.new_empty(0)


@twin_of("torch_cluster::fps")
def fps(src: torch.Tensor, ptr: torch.Tensor, ratio: Any, random_start: bool) -> torch.Tensor:
    if clouds.cluster_version() < (1, 6):
        return _fps(src, ptr, ratio, random_start, 1e38, torch.float32)
    return _fps(src, ptr, ratio, random_start, 5e4, ratio.dtype)


@twin_of("pyg::fps")
def pyg_fps(
    src: torch.Tensor, ptr: torch.Tensor, ratio: float = 0.5, random_start: bool = True
) -> Any:
    return _fps(src, ptr, ratio, random_start, 5e4, torch.float32)
