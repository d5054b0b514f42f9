"""Batches of point clouds, and distances that round as torch_cluster's CUDA kernels round them.

A pair on the edge of a radius, or a tie, comes out the GPU's way only if every rounding is the
same. That arithmetic is slow, so searches first narrow the field with one float64 matrix product.
"""

import functools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch

from .._state.environment import version_of

Array = Any
_ONE_THREAD = 2**18  # For a product with more multiplications, BLAS starts threads of its own.


@functools.lru_cache(maxsize=None)
def cluster_version() -> Tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version_of("torch_cluster"))[:3])) or (1, 6, 3)


def quietly(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Overflows and NaNs are part of the kernels' arithmetic, and no cause for a warning."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):
            return fn(*args, **kwargs)

    return call


def points_of(tensor: torch.Tensor) -> Array:
    array = (tensor.detach() if tensor.requires_grad else tensor).numpy()
    return array.reshape(len(array), int(np.prod(array.shape[1:]))) if array.ndim != 2 else array


def _fused(a: Array, b: Array, total: Array) -> Array:
    """a * b + total in float64 with one rounding, from the exact errors of the two steps."""

    def halves(value: Array) -> Tuple[Array, Array]:
        scaled = value * (2.0**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    (a1, a2), (b1, b2), product = halves(a), halves(b), a * b
    lost = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2
    rough = product + total
    share = rough - product
    fix = lost + ((product - (rough - share)) + (total - share))
    return rough + np.where(fix == fix, fix, 0)


def dot(a: Array, b: Array) -> Array:
    """The kernels' `total += a[d] * b[d]` over the first axis. nvcc fuses it, but not for half."""
    total = a[0] * b[0]
    for axis in range(1, len(a)):
        if total.dtype == np.float16:
            total += a[axis] * b[axis]
        elif total.dtype == np.float32:
            exact = np.multiply(a[axis], b[axis], dtype=np.float64)
            exact += total
            total = exact.astype(np.float32)
        else:
            total = _fused(a[axis], b[axis], total)
    return total


def squared_distance(a: Array, b: Array) -> Array:
    """Between points whose first axis holds the coordinates."""
    difference = a - b
    return dot(difference, difference)


@functools.lru_cache(maxsize=None)
def rounding_error(dtype: Any, dims: int) -> Tuple[float, float]:
    """Bounds, relative and absolute, on how far `squared_distance` is from the truth."""
    step, smallest = float(np.finfo(dtype).eps), float(np.finfo(dtype).tiny)
    return (1 + step) ** (dims + 4) - 1, dims * step * smallest


class Cloud(NamedTuple):
    points: range  # Rows of x.
    queries: range  # Rows of y.


def clouds_of(
    x: torch.Tensor, y: torch.Tensor, ptr_x: Optional[torch.Tensor], ptr_y: Optional[torch.Tensor]
) -> List[Cloud]:
    xs = [0, x.size(0)] if ptr_x is None else ptr_x.tolist()
    ys = [0, y.size(0)] if ptr_y is None else ptr_y.tolist()
    if len(xs) != len(ys) or x.shape[1:] != y.shape[1:] or x.dtype != y.dtype:
        raise ValueError("x and y must have the same dtype, dimensions and number of clouds")
    ys[0], ys[-1] = 0, y.size(0)  # The kernels give stray queries to the cloud at that end.
    bounds = zip(xs, xs[1:], ys, ys[1:])
    return [Cloud(range(a, b), range(c, d)) for a, b, c, d in bounds if a < b and c < d]


def batches(clouds: List[Cloud], pairs: int) -> Iterator[List[Cloud]]:
    """Runs of clouds that, padded to one size, have at most so many pairs. A big one goes alone."""
    run: List[Cloud] = []
    points = queries = 0
    for cloud in clouds:
        points, queries = max(points, len(cloud.points)), max(queries, len(cloud.queries))
        if run and (len(run) + 1) * points * queries > pairs:
            yield run
            run, points, queries = [], len(cloud.points), len(cloud.queries)
        run.append(cloud)
    if run:
        yield run


def is_regular(spans: Sequence[range]) -> bool:
    """Whether they are of one size, and follow each other with no gap."""
    sizes = set(map(len, spans))
    return len(sizes) == 1 and spans[-1].stop - spans[0].start == sizes.pop() * len(spans)


def padded(spans: Sequence[range]) -> Array:
    """One row of indices for each span, filled up with -1."""
    width = max(map(len, spans))
    if is_regular(spans):
        return np.arange(spans[0].start, spans[-1].stop).reshape(len(spans), width)
    ends = np.array([(span.start, span.stop) for span in spans])
    index = ends[:, :1] + np.arange(width)
    return np.where(index < ends[:, 1:], index, -1)


class Product:
    """Squared distances as one product: (x, |x|², 1) · (-2y, 1, |y|²).

    `error` bounds how far they are from the truth. Index -1 is a filler, at no finite distance.
    """

    def __init__(self, x: Array, y: Array) -> None:
        count, dims = x.shape
        both = np.ones((count + len(y) + 2, dims + 2))
        self._points, self._queries = both[: count + 1], both[count + 1 :]
        self._points[:-1, :dims], self._queries[:-1, :dims] = x, y
        norms = np.einsum("ij,ij->i", both[:, :dims], both[:, :dims])
        self.error = 2e-13 * dims * float(norms[norms < np.inf].max())
        norms[count] = norms[-1] = np.inf
        self._points[:, dims], self._queries[:, dims + 1] = norms[: count + 1], norms[count + 1 :]
        self._queries[:, :dims] *= -2
        self._memory: Dict[int, Array] = {}

    def __call__(self, queries: Array, points: Array) -> Array:
        """For indices (clouds, m) and (clouds, n), the distances. They last until the next call."""
        left = self._queries.take(queries, 0)
        right = self._points.take(points, 0).transpose(0, 2, 1)
        shape, size = (*queries.shape, points.shape[1]), queries.size * points.shape[1]
        thread = threading.get_ident()
        if size > len(self._memory.get(thread, ())):  # Fresh pages cost more than the product.
            self._memory[thread] = np.empty(size)
        near = self._memory[thread][:size].reshape(shape)
        step = max(1, _ONE_THREAD // (right.shape[1] * right.shape[2]))
        for at in range(0, shape[1], step):
            np.matmul(left[:, at : at + step], right, out=near[:, at : at + step])
        return near


def in_threads(fn: Callable[[Any], Any], items: List[Any]) -> List[Any]:
    """With as many threads as torch may use. numpy lets go of the GIL."""
    threads = min(torch.get_num_threads(), len(items) // 2)
    if threads < 2:
        return [fn(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(fn, items))


def pairs_at(flat: Array, queries: Array, points: Array) -> Array:
    """The (query, point) edges at these places of a flattened (clouds, m, n) tile."""
    (clouds, height), width = queries.shape, points.shape[1]
    local = flat // width
    places = flat - (local if clouds == 1 else local - local // height) * width
    edges = np.empty((2, len(flat)), np.int64)
    queries.take(local, out=edges[0], mode="clip")
    points.take(places, out=edges[1], mode="clip")
    return edges


def first_of_each(edges: Array, cap: int) -> Array:
    """Keep `cap` edges for each query. They come sorted by query."""
    keep = np.ones(edges.shape[1], bool)
    keep[cap:] = edges[0, cap:] != edges[0, : max(0, len(keep) - cap)]
    return edges if keep.all() else edges.compress(keep, 1)


def joined(pieces: List[Array]) -> torch.Tensor:
    if not pieces:
        return torch.from_numpy(np.empty((2, 0), np.int64))
    whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, 1)
    return torch.from_numpy(np.ascontiguousarray(whole))
