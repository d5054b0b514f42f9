"""A thin slice of a large tensor, such as one column, which must travel without what lies between.

Its copy has a small gap wherever it has a large one. So the copy is contiguous, and can be viewed
in another shape, just where the slice can.
"""

import itertools
from typing import Any, Iterator, List, Optional, Sequence, Tuple

import torch

SLACK = 2**16  # So many elements beside a slice's own are not worth saving.
CHUNK = 2**20


def extent(tensor: torch.Tensor) -> int:
    """How many elements of storage lie between the tensor's first and last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))


def _dims(tensor: torch.Tensor) -> List[int]:
    """Those that move through memory, from the innermost."""
    moving = [dim for dim in range(tensor.dim()) if tensor.size(dim) > 1 and tensor.stride(dim)]
    return sorted(moving, key=tensor.stride)


def compact_strides(tensor: torch.Tensor) -> Optional[Tuple[int, ...]]:
    """None for a tensor whose dimensions interleave."""
    strides, reach, dense, packed = [0] * tensor.dim(), 1, 1, 1
    for dim in _dims(tensor):
        if tensor.stride(dim) < reach:
            return None
        strides[dim] = packed
        if tensor.stride(dim) != dense:  # An even stride stays even, for `view_as_complex`.
            strides[dim] += 1 + (packed > 1 and (packed + 1 - tensor.stride(dim)) % 2)
        reach += (tensor.size(dim) - 1) * tensor.stride(dim)
        dense, packed = tensor.size(dim) * tensor.stride(dim), tensor.size(dim) * strides[dim]
    for dim in range(tensor.dim()):  # A dimension of size 1 keeps its place in the order.
        if tensor.size(dim) == 1 and tensor.stride(dim):
            inner = [d for d in _dims(tensor) if tensor.stride(d) < tensor.stride(dim)]
            strides[dim] = max([tensor.size(d) * strides[d] for d in inner], default=1)
    return tuple(strides)


def _are_apart(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether they take different columns of the same rows."""
    row = max([one.stride(dim) for dim in _dims(one)], default=0)
    spans = []
    for tensor in (one, other) if row else ():
        inner = [dim for dim in _dims(tensor) if tensor.stride(dim) % row]
        start = int(tensor.storage_offset()) % row
        spans.append((start, start + sum((tensor.size(d) - 1) * tensor.stride(d) for d in inner)))
    if not spans:
        return False
    first, second = sorted(spans)
    return first[1] < second[0] and second[1] < row


def travel_alone(tensors: Sequence[torch.Tensor], span: int, must_share: bool) -> bool:
    """Whether these windows on one stretch of storage are better copied one by one."""
    if span <= SLACK + 2 * sum(tensor.numel() for tensor in tensors):
        return False
    if must_share and not all(_are_apart(*pair) for pair in itertools.combinations(tensors, 2)):
        return False
    return all(compact_strides(tensor) is not None for tensor in tensors)


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    sizes = [size if step else 1 for size, step in zip(tensor.shape, tensor.stride())]
    return tensor.as_strided(sizes, [step or 1 for step in tensor.stride()])


def in_chunks(tensor: torch.Tensor, copy: torch.Tensor) -> Iterator[Tuple[Any, Any]]:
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
