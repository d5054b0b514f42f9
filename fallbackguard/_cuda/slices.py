"""Copying a thin slice of a large tensor, such as one column, without what lies between.

The copy has a small gap wherever the slice has a large one. So the copy is contiguous, and can be
viewed in another shape, in just the cases where the slice is or can.
"""

import itertools
from typing import Iterator, List, Optional, Sequence, Tuple

import torch

SLACK = 2**16  # So many elements beside a slice's own are not worth saving.
CHUNK = 2**20  # The most elements of storage that one part from `in_chunks` spans.


def extent(tensor: torch.Tensor) -> int:
    """How many elements of storage lie between the tensor's first and last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))


def _dims(tensor: torch.Tensor) -> List[int]:
    """The dimensions that move through memory, from the innermost."""
    moving = [dim for dim in range(tensor.dim()) if tensor.size(dim) > 1 and tensor.stride(dim)]
    return sorted(moving, key=tensor.stride)


def compact_strides(tensor: torch.Tensor) -> Optional[Tuple[int, ...]]:
    """The strides for a slice's copy, or None for a tensor whose dimensions interleave."""
    strides = [0] * tensor.dim()
    reach = 1  # The extent of the dimensions so far, in the slice.
    dense = 1  # The next dimension's stride in the slice, if it leaves no gap.
    packed = 1  # The next dimension's stride in the copy, if it leaves no gap.
    for dim in _dims(tensor):
        size = tensor.size(dim)
        stride = tensor.stride(dim)
        if stride < reach:
            return None
        strides[dim] = packed
        if stride != dense:
            strides[dim] += 1
            # An even stride stays even, for `view_as_complex`.
            if packed > 1 and strides[dim] % 2 != stride % 2:
                strides[dim] += 1
        reach += (size - 1) * stride
        dense = size * stride
        packed = size * strides[dim]
    for dim in range(tensor.dim()):  # A dimension of size 1 keeps its place in the order.
        if tensor.size(dim) == 1 and tensor.stride(dim):
            inner = [d for d in _dims(tensor) if tensor.stride(d) < tensor.stride(dim)]
            strides[dim] = max([tensor.size(d) * strides[d] for d in inner], default=1)
    return tuple(strides)


def _are_apart(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two slices take different columns of the same rows."""
    row = max([one.stride(dim) for dim in _dims(one)], default=0)
    if row == 0:
        return False
    spans = []  # The first and last column of each slice.
    for tensor in (one, other):
        inner = [dim for dim in _dims(tensor) if tensor.stride(dim) % row]
        start = int(tensor.storage_offset()) % row
        spans.append((start, start + sum((tensor.size(d) - 1) * tensor.stride(d) for d in inner)))
    (_, left_end), (right_start, right_end) = sorted(spans)
    return left_end < right_start and right_end < row


def travel_alone(tensors: Sequence[torch.Tensor], span: int, must_share: bool) -> bool:
    """Whether these windows on one stretch of storage are better copied one by one.

    `span` is the stretch's length. With `must_share`, windows that may overlap stay together.
    """
    if span <= SLACK + 2 * sum(tensor.numel() for tensor in tensors):
        return False
    if must_share and not all(_are_apart(*pair) for pair in itertools.combinations(tensors, 2)):
        return False
    return all(compact_strides(tensor) is not None for tensor in tensors)


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """A view in which each broadcast dimension has size 1."""
    sizes = [size if step else 1 for size, step in zip(tensor.shape, tensor.stride())]
    return tensor.as_strided(sizes, [step or 1 for step in tensor.stride()])


def in_chunks(
    tensor: torch.Tensor, copy: torch.Tensor
) -> Iterator[Tuple[torch.Tensor, torch.Tensor]]:
    """Matching parts of a slice and its copy. Each part of the slice spans at most a chunk."""
    if extent(tensor) <= CHUNK:
        yield tensor, copy
        return
    dim = _dims(tensor)[-1]
    step = max(1, CHUNK // tensor.stride(dim) - 1)
    for parts in zip(tensor.split(step, dim), copy.split(step, dim)):
        yield from in_chunks(*parts)


def in_original(step: int, copy: torch.Tensor, original: torch.Tensor) -> int:
    """A distance in the copy's memory, as a distance in the slice's."""
    total = 0
    for dim in reversed(_dims(copy)):
        count, step = divmod(step, copy.stride(dim))
        total += count * original.stride(dim)
    return total
