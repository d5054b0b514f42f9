"""Batches of point clouds, and distances that round as torch_cluster's CUDA kernels round them.

A pair on the edge of a radius, or a tie, comes out the GPU's way only if every rounding is the
same. That arithmetic is slow, so searches first narrow the field with one float64 matrix product.
"""

import functools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Dict,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    TypeVar,
    cast,
)

import numpy as np
import torch

from .._core.environment import version_of
from .registry import F

if TYPE_CHECKING:  # The numpy of Python 3.6 has no generic types.
    Array = np.ndarray[Any, np.dtype[Any]]
else:
    Array = np.ndarray
Item = TypeVar("Item")
_ONE_THREAD = 2**18  # For a product with more multiplications, BLAS starts threads of its own.


@functools.lru_cache(maxsize=None)
def cluster_version() -> Tuple[int, ...]:
    """Return the installed version of torch_cluster, or 1.6.3 if there is none to read."""
    numbers = re.findall(r"\d+", version_of("torch_cluster"))[:3]
    if not numbers:
        return (1, 6, 3)
    return tuple(map(int, numbers))


def without_numpy_warnings(fn: F) -> F:
    """Make a function run without numpy's warnings.

    Overflows and NaNs are part of the kernels' arithmetic.
    """

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):
            return fn(*args, **kwargs)

    return cast(F, call)


def points_of(tensor: torch.Tensor) -> Array:
    """Return the tensor as an array of (points, coordinates)."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    array = tensor.numpy()
    if array.ndim == 2:
        return array
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def _fused(a: Array, b: Array, total: Array) -> Array:
    """Compute a * b + total in float64 with one rounding, from the two steps' exact errors."""

    def halves(value: Array) -> Tuple[Array, Array]:
        """Split each number into two whose products are exact, by Veltkamp's method."""
        scaled = value * (2.0**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    a1, a2 = halves(a)
    b1, b2 = halves(b)
    product = a * b
    lost = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2
    rough = product + total
    share = rough - product
    fix = lost + ((product - (rough - share)) + (total - share))
    corrected: Array = rough + np.where(fix == fix, fix, 0)  # After an overflow, `fix` is NaN.
    return corrected


def dot(a: Array, b: Array) -> Array:
    """Sum `a[d] * b[d]` over the first axis, with the kernels' roundings.

    nvcc fuses each multiplication with its addition, except in half precision.
    """
    total: Array = a[0] * b[0]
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
    """Return the kernels' squared distance of points whose first axis holds the coordinates."""
    difference = a - b
    return dot(difference, difference)


@functools.lru_cache(maxsize=None)
def rounding_error(dtype: "np.dtype[Any]", dims: int) -> Tuple[float, float]:
    """Return bounds, relative and absolute, on how far `squared_distance` is from the truth."""
    step = float(np.finfo(dtype).eps)
    smallest = float(np.finfo(dtype).tiny)
    return (1 + step) ** (dims + 4) - 1, dims * step * smallest


class Cloud(NamedTuple):
    """One cloud of a batch: the points to search, and the queries to search them for."""

    points: range  # Rows of x.
    queries: range  # Rows of y.


def clouds_of(
    x: torch.Tensor, y: torch.Tensor, ptr_x: Optional[torch.Tensor], ptr_y: Optional[torch.Tensor]
) -> List[Cloud]:
    """Split a batch into its clouds, and leave out those with no points or no queries."""
    xs = [0, x.size(0)] if ptr_x is None else ptr_x.tolist()
    ys = [0, y.size(0)] if ptr_y is None else ptr_y.tolist()
    if len(xs) != len(ys) or x.shape[1:] != y.shape[1:] or x.dtype != y.dtype:
        raise ValueError("x and y must have the same dtype, dimensions and number of clouds")
    ys[0], ys[-1] = 0, y.size(0)  # The kernels give stray queries to the cloud at that end.
    bounds = zip(xs, xs[1:], ys, ys[1:])
    return [Cloud(range(a, b), range(c, d)) for a, b, c, d in bounds if a < b and c < d]


def batches(clouds: List[Cloud], pairs: int) -> Iterator[List[Cloud]]:
    """Group the clouds into runs that, padded to one size, have at most so many pairs.

    A cloud that has more pairs goes alone.
    """
    run: List[Cloud] = []
    points = queries = 0
    for cloud in clouds:
        points, queries = max(points, len(cloud.points)), max(queries, len(cloud.queries))
        if run and (len(run) + 1) * points * queries > pairs:
            yield run
            run = []
            points, queries = len(cloud.points), len(cloud.queries)
        run.append(cloud)
    if run:
        yield run


def is_regular(spans: Sequence[range]) -> bool:
    """Whether the spans are of one size, and follow each other with no gap."""
    sizes = set(map(len, spans))
    return len(sizes) == 1 and spans[-1].stop - spans[0].start == sizes.pop() * len(spans)


def padded(spans: Sequence[range]) -> Array:
    """Return one row of indices for each span, filled up with -1."""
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
        self._points = both[: count + 1]
        self._queries = both[count + 1 :]
        self._points[:-1, :dims] = x
        self._queries[:-1, :dims] = y
        norms = np.einsum("ij,ij->i", both[:, :dims], both[:, :dims])
        self.error = 2e-13 * dims * float(norms[norms < np.inf].max())
        norms[count] = norms[-1] = np.inf
        self._points[:, dims] = norms[: count + 1]
        self._queries[:, dims + 1] = norms[count + 1 :]
        self._queries[:, :dims] *= -2
        self._memory: Dict[int, Array] = {}

    def __call__(self, queries: Array, points: Array) -> Array:
        """Return the (clouds, m, n) distances for indices (clouds, m) and (clouds, n).

        The thread's next call overwrites the result.
        """
        left = self._queries.take(queries, 0)
        right = self._points.take(points, 0).transpose(0, 2, 1)
        shape = (*queries.shape, points.shape[1])
        size = queries.size * points.shape[1]
        thread = threading.get_ident()
        if size > len(self._memory.get(thread, ())):  # Fresh pages cost more than the product.
            self._memory[thread] = np.empty(size)
        near = self._memory[thread][:size].reshape(shape)
        step = max(1, _ONE_THREAD // (right.shape[1] * right.shape[2]))
        for at in range(0, shape[1], step):
            np.matmul(left[:, at : at + step], right, out=near[:, at : at + step])
        return near


def in_threads(fn: Callable[[Item], Array], items: List[Item]) -> List[Array]:
    """Map `fn` over the items in as many threads as torch may use. numpy lets go of the GIL."""
    threads = min(torch.get_num_threads(), len(items) // 2)
    if threads < 2:
        return [fn(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(fn, items))


def pairs_at(flat: Array, queries: Array, points: Array) -> Array:
    """Return the (query, point) edges at these places of a flattened (clouds, m, n) tile."""
    clouds, height = queries.shape
    width = points.shape[1]
    # `local` indexes the flattened queries, and `places` the flattened points.
    local = flat // width
    if clouds == 1:
        places = flat - local * width
    else:
        places = flat - (local - local // height) * width
    edges = np.empty((2, len(flat)), np.int64)
    queries.take(local, out=edges[0], mode="clip")
    points.take(places, out=edges[1], mode="clip")
    return edges


def first_of_each(edges: Array, cap: int) -> Array:
    """Keep the first `cap` edges of each query. The edges must be sorted by query."""
    keep = np.ones(edges.shape[1], bool)
    keep[cap:] = edges[0, cap:] != edges[0, : max(0, len(keep) - cap)]
    return edges if keep.all() else edges.compress(keep, 1)


def joined(pieces: List[Array]) -> torch.Tensor:
    """Concatenate arrays of edges into one contiguous (2, edges) tensor."""
    if not pieces:
        return torch.from_numpy(np.empty((2, 0), np.int64))
    whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, 1)
    return torch.from_numpy(np.ascontiguousarray(whole))
