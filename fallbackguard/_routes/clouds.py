"""Batches of point clouds, and distances that round as torch_cluster's CUDA kernels round them.

A pair on the edge of a radius, or a tie, comes out the GPU's way only if every rounding is the
same. That arithmetic is slow, so searches first narrow the field with one float64 matrix product.
"""

import functools
import re
from typing import Iterator, List, NamedTuple, Optional, Sequence, Tuple

import torch

from .._compat import HALVES
from .._environment import version_of

# Bounds the matrix product's error, as a share of |x|² + |y|².
PRODUCT_ERROR = 1e-13
INFINITY = float("inf")


@functools.lru_cache(maxsize=None)
def cluster_version() -> Tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version_of("torch_cluster"))[:3])) or (1, 6, 3)


def widened(values: torch.Tensor) -> torch.Tensor:
    """Old torch has no half arithmetic on the CPU, so halves are held in float32."""
    return values.float() if values.dtype in HALVES else values


def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return widened(values.to(dtype))


def constant(value: float, dtype: torch.dtype) -> float:
    return rounded(torch.tensor(value, dtype=torch.float64, device="cpu"), dtype).item()


def _fused(a: torch.Tensor, b: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """a * b + total in float64 with one rounding, from the exact errors of the two steps."""

    def halves(value: torch.Tensor) -> Tuple[torch.Tensor, torch.Tensor]:
        scaled = value * (2.0**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    (a1, a2), (b1, b2), product = halves(a), halves(b), a * b
    lost = ((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2
    rough = product + total
    share = rough - product
    fix = lost + ((product - (rough - share)) + (total - share))
    return rough + fix.masked_fill(fix != fix, 0)


def dot(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The kernels' `total += a[d] * b[d]` over the first axis. nvcc fuses it, but not for half."""
    if dtype == torch.float64:
        total = a[0] * b[0]
        for axis in range(1, len(a)):
            total = _fused(a[axis], b[axis], total)
    elif dtype in HALVES:
        total, *terms = rounded(a * b, dtype)
        for term in terms:
            total = rounded(total + term, dtype)
    else:
        wide = a.double()
        first, *terms = wide * (wide if b is a else b.double())
        total = first.float()
        for term in terms:
            total = (term + total.double()).float()
    return total


def squared_distance(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Between widened points whose first axis holds the coordinates."""
    difference = rounded(a - b, dtype)
    return dot(difference, difference, dtype)


def rounding_error(dtype: torch.dtype, dims: int) -> Tuple[float, float]:
    """Bounds, relative and absolute, on how far `squared_distance` is from the truth."""
    step, tiny = {torch.float64: (2.0**-52, 0.0), torch.float32: (2.0**-23, 1e-44)}.get(
        dtype, (2.0**-10 if dtype == torch.float16 else 2.0**-7, 2.0**-24)
    )
    return (1 + step) ** (dims + 4) - 1, tiny * dims


class Cloud(NamedTuple):
    points: range  # Rows of x.
    queries: range  # Rows of y.


def clouds_of(
    x: torch.Tensor, y: torch.Tensor, ptr_x: Optional[torch.Tensor], ptr_y: Optional[torch.Tensor]
) -> List[Cloud]:
    xs = [0, len(x)] if ptr_x is None else ptr_x.tolist()
    ys = [0, len(y)] if ptr_y is None else ptr_y.tolist()
    if len(xs) != len(ys) or x.size(1) != y.size(1) or x.dtype != y.dtype:
        raise ValueError("x and y must have the same dtype, dimensions and number of clouds")
    ys[0], ys[-1] = 0, len(y)  # The kernels give stray queries to the cloud at that end.
    every = (Cloud(range(*xs[i : i + 2]), range(*ys[i : i + 2])) for i in range(len(xs) - 1))
    return [cloud for cloud in every if cloud.points and cloud.queries]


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


def padded(spans: Sequence[range], filler: int, device: torch.device) -> torch.Tensor:
    """One row of indices for each span, filled up with `filler`."""
    width = max(map(len, spans))
    if spans[-1].stop - spans[0].start == width * len(spans) == sum(map(len, spans)):
        return torch.arange(spans[0].start, spans[-1].stop, device=device).view(len(spans), width)
    ends = torch.tensor([(span.start, span.stop) for span in spans], device=device)
    index = ends[:, :1] + torch.arange(width, device=device)
    return index.masked_fill_(index >= ends[:, 1:], filler)


class Product:
    """Squared distances as one product: (x, |x|², 1) · (-2y, 1, |y|²).

    Row `len(x)` of the points and row `len(y)` of the queries are fillers, far from everything.
    """

    def __init__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        dims = x.size(1)
        both = x.new_ones((len(x) + len(y) + 2, dims + 2), dtype=torch.float64)
        self._points, self._queries = both[: len(x) + 1], both[len(x) + 1 :]
        self._points[:-1, :dims] = x
        self._queries[:-1, :dims] = y
        norms = both[:, :dims].pow(2).sum(1)
        largest = norms.masked_fill(~(norms < INFINITY), 0).max()
        self.error = 2 * PRODUCT_ERROR * dims * largest.item()
        norms[len(x)] = norms[-1] = INFINITY
        self._points[:, dims] = norms[: len(x) + 1]
        self._queries[:, dims + 1] = norms[len(x) + 1 :]
        self._queries[:, :dims] *= -2

    def __call__(self, queries: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        """For index tensors (clouds, m) and (clouds, n), the (clouds, m, n) distances."""

        def rows(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
            return table.index_select(0, index.reshape(-1)).view(*index.shape, -1)

        return torch.bmm(rows(self._queries, queries), rows(self._points, points).transpose(1, 2))


def ranks(rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Each entry's place within its row, for sorted `rows` that occur `counts` times."""
    starts = counts.cumsum(0) - counts
    return torch.arange(len(rows), device=rows.device) - starts.index_select(0, rows)


def occurrences(rows: torch.Tensor, size: int) -> torch.Tensor:
    if rows.device.type == "cpu":
        return torch.bincount(rows, minlength=size) if len(rows) else rows.new_zeros(size)
    return rows.new_zeros(size).scatter_add_(0, rows, torch.ones_like(rows))  # bincount would wait.


def edges(pieces: List[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    if not pieces:
        return like.new_empty((2, 0), dtype=torch.long)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
