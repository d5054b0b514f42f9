"""torch_cluster's `fps`, `grid_cluster` and `random_walk` on the CPU, with CUDA's results.

The ops' own CPU kernels give other results. `fps` takes its starts from libc's `rand()`, which no
torch seed reaches, and rounds and breaks ties in another way. `grid_cluster` divides integers as
floats. `random_walk` must use the GPU's random numbers, in the order in which CUDA does.
"""

from typing import Any, Optional, Sequence, Tuple, Union

import numpy as np
import torch

from .._compat.devices import CPU
from . import clouds
from .clouds import Array
from .registry import cpu_substitute

_THREADS = 256  # The kernel's block has this many threads.
_POINTS = 2**16  # Clouds advance together, up to this many points.
_TABLE_PAIRS = 2**20  # Below this, all distances at once cost less than one row at each step.


def _floors(points: Array) -> Tuple[Array, Array]:
    """Return two float32 factors whose product is under every rounded distance.

    The points are (dims, clouds, n).
    """
    dims = len(points)
    centred = points - points[:, :, :1].astype(np.float64)
    relative, absolute = clouds.rounding_error(points.dtype, dims)
    norms = (centred * centred).sum(0, keepdims=True)
    error = 1e-6 * (dims + 6) * np.where(norms < np.inf, norms, 0).max(2, keepdims=True)
    ones = np.ones_like(norms)
    left = np.concatenate([-2 * centred, ones, norms]) * max(0.0, 1 - relative)
    left[-1:] -= error + absolute + 1e-36
    right = np.concatenate([centred, norms, ones]).transpose(1, 0, 2)
    left = left.reshape(dims + 2, -1).T[:, None]
    return left.astype(np.float32, order="C"), right.astype(np.float32, order="C")


def _exactly(src: Array, index: Array, best: Array, first: Array, steps: int) -> Array:
    """Return each step's picks, as flat places in `index`.

    `best` holds each point's distance from its nearest pick, and `first` each cloud's first pick. A
    pick brings few points nearer, and only the candidates are measured as the kernel does it.
    """
    count, width = index.shape
    points = src.T.take(index, 1)
    flat = points.reshape(len(points), -1)
    rows = np.arange(count) * width
    nearest = best.reshape(-1)  # `nearest` is a view, so writing to it updates `best`.
    left, right = _floors(points)
    picks = [first + rows]
    floor = np.empty((count, 1, width), np.float32)
    is_far = np.empty(index.size, bool)
    for _ in range(steps - 1):
        np.matmul(left.take(picks[-1], 0), right, out=floor)
        np.greater_equal(floor.reshape(-1), nearest, out=is_far)
        (near,) = np.logical_not(is_far, out=is_far).nonzero()
        latest = clouds.squared_distance(
            flat.take(picks[-1].take(near // width), 1), flat.take(near, 1)
        )
        nearest[near] = np.fmin(nearest.take(near), latest)  # CUDA's min skips NaN too.
        picks.append(best.argmax(1) + rows)
    return np.array(picks)


def _from_a_table(
    src: Array, index: Array, best: Array, first: Array, steps: int
) -> Optional[Array]:
    """Return `_exactly`'s picks from true distances, or None if rounding could change a pick."""
    product = clouds.Product(src, src)
    real = np.maximum(index, 0)
    table = product(real, real).astype(src.dtype).reshape(index.size, -1)
    history = np.empty((steps - 1, *best.shape), src.dtype)
    rows = np.arange(len(index)) * index.shape[1]
    picks = [first + rows]
    for after in history:
        best = np.minimum(best, table.take(picks[-1], 0), out=after)
        picks.append(best.argmax(1) + rows)
    found = np.array(picks)
    history = history.reshape(steps - 1, index.size)
    winners = history[np.arange(steps - 1)[:, None], found[1:]]
    relative, absolute = clouds.rounding_error(src.dtype, src.shape[1])
    close = winners * (1 - 3 * relative) - 3 * (absolute + product.error)
    rivals = np.count_nonzero(history.reshape(steps - 1, *index.shape) >= close[:, :, None])
    return found if rivals == winners.size and (close > 0).all() else None


def _sample(src: Array, spans: Sequence[range], starts: Array, counts: Array, far: float) -> Array:
    """Pick `counts` rows of `src` from each span, beginning at `starts`.

    `far` is the distance that the kernel gives every point before the first pick.
    """
    index = clouds.padded(spans)
    steps = int(counts.max())
    if index.shape[1] > _THREADS:
        # Thread t sees points t, t + 256, ..., and the lowest thread wins a tie, so sort by thread.
        order = np.argsort(np.arange(index.shape[1]) % _THREADS, kind="mergesort")
        index = index[:, order]
        starts = order.argsort()[starts]
    best = np.where(index < 0, -1, far).astype(src.dtype, order="C")
    picks = None
    if index.size * index.shape[1] <= _TABLE_PAIRS and src.itemsize > 2 and np.isfinite(src).all():
        picks = _from_a_table(src, index, best, starts, steps)
    if picks is None:
        picks = _exactly(src, index, best, starts, steps)
    wanted: Array = index.take(picks.T)[np.arange(steps) < counts[:, None]]
    return wanted


@clouds.without_numpy_warnings
def _fps(
    device: torch.device,
    src: torch.Tensor,
    ptr: torch.Tensor,
    ratio: Array,
    random: bool,
    far: float,
) -> torch.Tensor:
    """Sample a share of each cloud. Like the kernel, this scales the sizes in `ratio`'s dtype."""
    points = clouds.points_of(src)
    bounds = ptr.numpy()
    sizes = bounds[1:] - bounds[:-1]
    counts = np.ceil(sizes.astype(ratio.dtype) * ratio).astype(np.int64)
    starts = np.zeros_like(counts)
    if random:
        uniform = torch.rand(len(sizes), dtype=src.dtype, device=device)
        scaled = uniform.cpu().numpy() * sizes.astype(ratio.dtype)
        starts = np.minimum(scaled.astype(np.int64), sizes - 1)

    wanted = np.flatnonzero(counts)
    picks = [np.empty(0, np.int64)]
    step = max(1, _POINTS // max([1, *sizes.tolist()]))
    for at in range(0, len(wanted), step):
        batch = wanted[at : at + step]
        spans = list(map(range, bounds[batch].tolist(), bounds[batch + 1].tolist()))
        picks.append(_sample(points, spans, starts[batch], counts[batch], far))
    return torch.from_numpy(np.concatenate(picks))


@cpu_substitute("torch_cluster::fps")
def fps(
    device: torch.device,
    src: torch.Tensor,
    ptr: torch.Tensor,
    ratio: Union[float, torch.Tensor],
    random_start: bool,
) -> torch.Tensor:
    """Sample as the installed version of torch_cluster does."""
    shares = ratio.numpy() if isinstance(ratio, torch.Tensor) else np.asarray(ratio)
    if clouds.cluster_version() < (1, 6):
        return _fps(device, src, ptr, np.asarray(shares, np.float32), random_start, 1e38)
    return _fps(device, src, ptr, shares, random_start, 5e4)


@cpu_substitute("pyg::fps")
def pyg_fps(
    device: torch.device,
    src: torch.Tensor,
    ptr: torch.Tensor,
    ratio: float = 0.5,
    random_start: bool = True,
) -> torch.Tensor:
    """Sample as pyg-lib does."""
    return _fps(device, src, ptr, np.asarray(ratio, np.float32), random_start, 5e4)


@cpu_substitute("torch_cluster::grid")
@clouds.without_numpy_warnings
def grid(
    device: torch.device,
    pos: torch.Tensor,
    size: torch.Tensor,
    start: Optional[torch.Tensor],
    end: Optional[torch.Tensor],
) -> torch.Tensor:
    """Return the number of the voxel that each point lies in."""
    points = clouds.points_of(pos)
    sizes = size.detach().numpy().reshape(-1)
    if len(sizes) != points.shape[1] or sizes.dtype != points.dtype:
        raise ValueError("size must have pos's dtype, and one entry for each of its dimensions")
    low = points.min(0) if start is None else start.detach().numpy()
    high = points.max(0) if end is None else end.detach().numpy()

    def cells(offsets: Array) -> Array:
        """Return how many whole voxels fit in each offset."""
        if points.dtype.kind == "f":
            quotients = offsets / sizes
        else:  # C's division rounds towards zero.
            quotients = (offsets - np.fmod(offsets, sizes)) // sizes
        return np.asarray(quotients, np.int64)

    strides = np.append(1, (cells(high - low) + 1).cumprod()[:-1])
    return torch.from_numpy((cells(points - low) * strides).sum(1))


@cpu_substitute("torch_cluster::random_walk")
def random_walk(
    device: torch.device,
    rowptr: torch.Tensor,
    col: torch.Tensor,
    start: torch.Tensor,
    walk_length: int,
    p: float,
    q: float,
) -> Any:
    """Return the nodes and the edges of each walk, or NotImplemented if CUDA cannot be matched."""
    # For biased walks CUDA seeds itself from the clock, so there is nothing to match.
    if (p, q) != (1, 1) or clouds.cluster_version() < (1, 5, 8):
        return NotImplemented
    shape = (len(start), walk_length)
    uniform = torch.rand(shape, dtype=torch.float32, device=device).to(CPU)
    nodes = start.new_empty((len(start), walk_length + 1))
    edges = start.new_empty(shape)
    nodes[:, 0] = here = start
    targets = torch.cat([col, col.new_zeros(1)])  # Edge -1, from a dead end, must index something.
    for step, fractions in enumerate(uniform.view(walk_length, len(start))):
        first = rowptr[here]
        degree = rowptr[here + 1] - rowptr[here]
        edge = (first + (fractions * degree.float()).long()).masked_fill_(degree == 0, -1)
        here = torch.where(degree == 0, here, targets[edge])
        nodes[:, step + 1] = here
        edges[:, step] = edge
    return nodes, edges
