"""Autograd's graph and engine."""

import itertools
from typing import Any, Callable, Iterable, Iterator, List, TypeVar

import torch

from .devices import cuda_started
from .interrupts import bracket
from .tensors import without_subclasses

T = TypeVar("T")
_C: Any = torch._C

_counter = getattr(getattr(_C, "_autograd", None), "_get_sequence_nr", None)
# From torch 1.10 a backward step sees what was assigned to a saved input's `.data` meanwhile.
SEES_NEW_DATA = hasattr(torch.autograd, "graph")
_calls = itertools.count()


def _changes_with_grad_mode() -> int:
    return next(_calls) if torch.is_grad_enabled() else -1


# From torch 2.1 each node shows a number, which tells the call that made it.
numbers_nodes = _counter is not None
next_node_number: Callable[[], int] = _counter or _changes_with_grad_mode


def is_numbered_in(node: Any, numbers: range) -> bool:
    """Where nodes show no number, any of them may be."""
    return not numbers_nodes or node._sequence_nr() in numbers


def running_node() -> Any:
    return getattr(_C, "_current_autograd_node", lambda: None)()


def root_nodes(roots: Any) -> List[Any]:
    """A backward pass starts from tensors or, from torch 2.2, from edges."""
    with without_subclasses():
        return [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]


def nodes_under(roots: Iterable[Any], stop: Any = ()) -> Iterator[Any]:
    """Each node that the roots lead to, once, without going into the `stop` nodes."""
    stack, seen = list(roots), {None, *stop}
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            stack.extend([earlier for earlier, _ in node.next_functions])


def on_this_thread(backward_pass: Callable[[], T]) -> T:
    """Run a backward pass on the calling thread, unless several GPUs could share the work.

    That saves handing each op to autograd's thread, and the CUDA error flag is the thread's own.
    """
    if cuda_started() and torch.cuda.device_count() > 1:
        return backward_pass()
    before, switch = _C._is_multithreading_enabled(), torch.autograd.set_multithreading_enabled
    return bracket(lambda: switch(False), backward_pass, lambda: switch(before))


def leave_missing_gradients(ctx: Any) -> None:
    """Before torch 1.7 a custom node always gets zeros for them."""
    if hasattr(ctx, "set_materialize_grads"):
        ctx.set_materialize_grads(False)
