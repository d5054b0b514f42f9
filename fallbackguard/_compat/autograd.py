"""Autograd's graph and engine."""

import functools
import itertools
from typing import (
    Any,
    Callable,
    Dict,
    Iterable,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Tuple,
    TypeVar,
)

import torch

from .features import has, probe
from .optional_torch import cuda_started
from .tensors import without_subclasses

T = TypeVar("T")
Node = Any  # One step of a backward pass. Before torch 2.0 the nodes share no class.
_C: Any = torch._C

# `backward` and `grad` look the engine up here at each call, however they were imported.
ENGINE_ATTRIBUTE = (torch.autograd.Variable, "_execution_engine")
FunctionNode: type = torch.autograd.function.BackwardCFunction  # A custom Function's node.
FunctionContext: type = _C._FunctionBase
# The Python modules from which torch calls its dispatcher and its engine.
CALLERS_OF_CPP = ("torch._ops", "torch.autograd", "torch.autograd.graph")

# From torch 1.10 a backward step sees what was assigned to a saved input's `.data` meanwhile.
SEES_NEW_DATA = has("autograd.graph")
# Before torch 1.9, `autograd.grad` walks the whole graph under its outputs, even past its inputs.
WALKS_PAST_INPUTS = not has("inference_mode")
# Before torch 1.6, a thread that waits for an inner pass runs steps of the outer one meanwhile.
MIXES_PASSES = not has("Tensor.as_subclass")
# From torch 2.1 each node shows a number. Each thread counts its own nodes, from 0.
numbers_nodes = has("_C._autograd._get_sequence_nr")
_calls = itertools.count()


def _changes_with_grad_mode() -> int:
    return next(_calls) if torch.is_grad_enabled() else -1


# The number that this thread's next node will get. It differs across any call that made nodes.
next_node_number: Callable[[], int] = probe(
    "_C._autograd._get_sequence_nr", _changes_with_grad_mode
)
# The node that this thread is running, or None. Before torch 2.0 it is always None.
running_node: Callable[[], Optional[Node]] = probe("_C._current_autograd_node", lambda: None)


def number_of(node: Node) -> int:
    """Return the node's number, on a torch that `numbers_nodes`."""
    number: int = node._sequence_nr()
    return number


def function_of(node: Node) -> Optional[Any]:
    """Return the custom `Function` that the node belongs to, or None for any other node."""
    return getattr(node, "_forward_cls", None)


def has_saved(node: Node, tensor: torch.Tensor) -> bool:
    """Return whether one of torch's nodes has saved this very tensor. Needs torch 1.10."""
    kind: Any = type(node)
    return any(getattr(node, name) is tensor for name in _saved_names(kind))


@functools.lru_cache(maxsize=None)
def _saved_names(kind: Any) -> List[str]:
    if issubclass(kind, FunctionContext):
        return []
    return [name[len("_raw") :] for name in dir(kind) if name.startswith("_raw_saved_")]


def root_nodes(roots: Iterable[Any]) -> List[Node]:
    """List the nodes that a backward pass starts from, given tensors or, from torch 2.2, edges."""
    with without_subclasses():
        return [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]


def nodes_under(roots: Iterable[Node], stop: Iterable[Node] = ()) -> Iterator[Node]:
    """Yield each node that the roots lead to, once, without going into the `stop` nodes."""
    stack = list(roots)
    seen = {None, *stop}
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            stack.extend([earlier for earlier, _ in node.next_functions])


class Request(NamedTuple):
    """What one call of the engine asks for."""

    roots: Tuple[Any, ...]
    keeps_graph: bool
    makes_graph: bool
    accumulates: bool  # The pass adds to `.grad`, as `backward` does and `grad` does not.

    @staticmethod
    def of(args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> "Request":
        given = dict(zip(("tensors", "grad_tensors", "keep_graph", "create_graph"), args), **kwargs)
        return Request(
            roots=given["tensors"],
            keeps_graph=given["keep_graph"],
            makes_graph=given["create_graph"],
            accumulates=given.get("accumulate_grad", len(args) < 5),
        )


class EngineProxy:
    """Replaces autograd's engine, and passes on all that a subclass does not define."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)


def call_engine(engine: Any, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
    """Run a backward pass. A frame of this function shows that the C++ below catches exceptions."""
    return engine.run_backward(*args, **kwargs)


def on_this_thread(backward_pass: Callable[[], T]) -> T:
    """Run a backward pass on the calling thread, unless several GPUs could share the work.

    Each op then needs no handover to autograd's thread, and CUDA's last error is the caller's own.
    """
    if cuda_started() and torch.cuda.device_count() > 1:
        return backward_pass()
    before = _C._is_multithreading_enabled()
    switch = torch.autograd.set_multithreading_enabled
    try:
        switch(False)
        return backward_pass()
    finally:
        switch(before)


_CAN_LEAVE_GRADIENTS = has("autograd.function.BackwardCFunction.set_materialize_grads")


def leave_missing_gradients(ctx: Any) -> None:
    """Have a custom node given None for a missing gradient. Before torch 1.7 it gets zeros."""
    if _CAN_LEAVE_GRADIENTS:
        ctx.set_materialize_grads(False)
