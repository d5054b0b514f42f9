"""Whether a twin only fills its output arguments, as native code often does.

No version counter shows such a write, so the failed attempt may have written there too. That does
not matter if the twin ignores what the arguments held. To learn that, we give it other values.
"""

from typing import Any, Callable, List

import torch

from .._compat.tensors import is_plain_memory
from .._model import containers
from .._model.ops import Args, Kwargs
from .arguments import HostArguments, HostCopy


def _same(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """For each element, whether the two agree. Old torch cannot compare halves on the CPU."""
    if one.is_floating_point():
        one, other = one.double(), other.double()
    return (one == other) | ((one != one) & (other != other))


def _agree(first: Any, second: Any, outputs: List[torch.Tensor]) -> bool:
    """Whether two runs gave the same result, beside the output arguments."""
    if type(first) in containers.ATOMS:
        return bool(first == second)
    skipped = set(map(id, outputs))
    ones = [tensor for tensor in containers.tensors(first) if id(tensor) not in skipped]
    others = [tensor for tensor in containers.tensors(second) if id(tensor) not in skipped]
    if [tensor.shape for tensor in ones] != [tensor.shape for tensor in others]:
        return False
    return all(bool(_same(one, other).all()) for one, other in zip(ones, others))


def only_fills(
    run: Callable[[Args, Kwargs], Any],
    arguments: HostArguments,
    changed: List[HostCopy],
    result: Any,
) -> bool:
    """Whether `run`, which has given `result`, ignored what the `changed` arguments held."""
    memories = [copy.memory for copy in arguments.copies]
    for copy in changed:
        if not is_plain_memory(copy.host) or copy.is_reshaped or memories.count(copy.memory) > 1:
            return False
    if arguments.edits():
        return False
    befores = [copy.values_before() for copy in changed]
    # Zeros and ones are safe even as indices, and each differs from the value that it replaces.
    starts = [_same(before, before.new_zeros(())).to(before.dtype) for before in befores]
    others = [start.clone() for start in starts]
    firsts = [copy.host for copy in changed]
    given = (arguments.args, arguments.kwargs)
    again = run(*containers.replaced(given, dict(zip(map(id, firsts), others))))
    for first, before, other, start in zip(firsts, befores, others, starts):
        is_left_alone = _same(first, before) & _same(other, start)
        if not (_same(first, other) | is_left_alone).all():
            return False
    return _agree(result, again, firsts + others)
