"""Rescuing a backward step by running its forward op again on the CPU, and the nodes for that."""

import functools
from typing import Any, Callable, List, Optional, Sequence, Tuple, cast

import torch

from .._compat import modes
from .._compat.autograd import leave_missing_gradients, nodes_under
from .._compat.devices import is_accelerator
from .._compat.tensors import (
    identity_of,
    is_plain_memory,
    is_subclass,
    memory_of,
    standalone,
    version,
)
from .._model import containers
from .._model.errors import FallbackError
from .._model.ops import Args, BackwardOp, Function, Kwargs, Op
from .._rescue import pipeline
from .._routes import cpu, stand_in
from .._state.process import state, thread

Gradients = Sequence[Any]


class FallbackGuard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: List[Any], backward: Any, *inputs: torch.Tensor) -> Any:
        leave_missing_gradients(ctx)
        ctx.step = backward
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return (None, None, *ctx.step(gradients))


def new_node(
    inputs: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    backward: Callable[[Gradients], Gradients] = tuple,
) -> Tuple[torch.Tensor, ...]:
    """Aliases of the outputs, whose history is one node that leads to the inputs."""
    return FallbackGuard.apply(list(map(standalone, outputs)), backward, *inputs)


def differentiable_inputs(args: Args, kwargs: Kwargs) -> List[torch.Tensor]:
    """The arguments that need a gradient, or none if nodes of ours would be in torch's way."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    if any(map(is_subclass, tensors)):
        return []
    inputs = list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())
    if not inputs or not is_accelerator(inputs[0].device) or not all(map(is_plain_memory, inputs)):
        return []
    special = (modes.is_tracing, modes.is_symbolic, modes.is_transformed, modes.saves_through_hooks)
    return [] if any(check() for check in special) else inputs


def nodes_between(outputs: Any, inputs: Any, input_edges: Any) -> Optional[List[Any]]:
    """A call's piece of the graph, or None if that piece cannot be put behind a node of ours."""
    if not all(is_plain_memory(t) and not is_subclass(t) and t.grad_fn for t in outputs):
        return None
    # Outputs that are views of an input, or of each other, must stay so for autograd.
    memories = [identity_of(tensor) for tensor in outputs]
    if len(set(memories)) < len(memories) or set(memories).intersection(map(memory_of, inputs)):
        return None
    nodes = []
    for node in nodes_under([t.grad_fn for t in outputs], stop=[node for node, _ in input_edges]):
        if hasattr(node, "variable"):  # A tensor that needs a gradient, and is no argument.
            return None
        nodes.append(node)
    return nodes


def differentiate(outputs: Any, inputs: Any, gradients: Gradients, keep: bool) -> Gradients:
    pairs = [(out, grad) for out, grad in zip(outputs, gradients) if grad is not None]
    if not pairs:
        return (None,) * len(inputs)
    return torch.autograd.grad(
        [out for out, _ in pairs],
        inputs,
        [grad for _, grad in pairs],
        retain_graph=keep,
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )


class Recomputation:
    """One forward call: `inputs` are among its arguments, and `places` index its results."""

    def __init__(self, op: Op, args: Args, kwargs: Kwargs, inputs: Any, places: List[int]) -> None:
        self._op, self._args, self._kwargs = op, args, kwargs
        self._inputs, self._places = tuple(inputs), places
        self._versions = self._read_versions()
        guard = state.guard_for_backward(thread.guard)
        self._guard = guard._replace(lease=guard.lease or state.new_lease(guard.options))
        self.was_recomputed = False

    def _read_versions(self) -> List[Any]:
        values = (*self._args, *self._kwargs.values())
        return [version(value) for value in values if isinstance(value, torch.Tensor)]

    def backward(self, on_device: Callable[[], Any], gradients: Gradients) -> Any:
        """What `on_device()` gives or, if that is refused, the inputs' gradients from the CPU."""
        self.was_recomputed = False
        op: Op = BackwardOp(self._op, lambda *args, **kwargs: on_device(), twin=self._on_cpu)
        if self._op.stand_in is not None:
            op = op.but(stand_in=self._with_stand_in)
        elif self._op.is_torchs:
            op = op.but(plans=self._plans)
        kwargs = dict(self._kwargs, _inputs=self._inputs, _gradients=tuple(gradients))
        return thread.call(lambda: pipeline.run(op, self._args, kwargs), guard=self._guard)

    def on_device(self, gradients: Gradients) -> Gradients:
        """The inputs' gradients, for when the call's own nodes are of no more use."""
        return self._anew(self._op.fn, (self._args, self._kwargs, self._inputs), gradients)

    def _on_cpu(self, *args: Any, _inputs: Any, _gradients: Gradients, **kwargs: Any) -> Gradients:
        def compute(*args: Any, **kwargs: Any) -> Any:
            return cpu.compute(self._op, args, kwargs, self._inputs[0].device)

        self.was_recomputed = True
        return self._anew(compute, (args, kwargs, _inputs), _gradients)

    def _with_stand_in(self, *args: Any, _inputs: Any, _gradients: Any, **kwargs: Any) -> Gradients:
        self.was_recomputed = True
        return self._anew(cast(Function, self._op.stand_in), (args, kwargs, _inputs), _gradients)

    def _plans(self, *args: Any, _inputs: Any, _gradients: Any, **kwargs: Any) -> List[Any]:
        """Each way to stand in for the forward op, differentiated."""

        def run(place: int) -> Gradients:
            def forward(*args: Any, **kwargs: Any) -> Any:
                return stand_in.plans_for(self._op, args, kwargs)[place]()

            self.was_recomputed = True
            return self._anew(forward, (args, kwargs, _inputs), _gradients)

        count = len(stand_in.plans_for(self._op, args, kwargs))
        return [functools.partial(run, place) for place in range(count)]

    def _anew(self, forward: Function, given: Any, gradients: Gradients) -> Gradients:
        if self._read_versions() != self._versions:
            raise FallbackError("its input was changed after the forward pass")
        # Copies, so that running statistics are not updated a second time.
        fresh = {id(tensor): tensor.clone() for tensor in containers.tensors(given)}
        args, kwargs, inputs = containers.replaced(given, fresh)
        inputs, draws = [tensor.requires_grad_() for tensor in inputs], _draws(inputs[0])
        with torch.enable_grad():
            every = containers.tensors(forward(*args, **kwargs))
        if not torch.equal(draws, _draws(inputs[0])):
            raise FallbackError("it draws random numbers, so it cannot be recomputed")
        outputs = [every[index] for index in self._places]
        if not all(output.requires_grad for output in outputs):
            raise FallbackError("its CPU version is not differentiable")
        gradients = [g if g is None else g.to(out.dtype) for g, out in zip(gradients, outputs)]
        return differentiate(outputs, inputs, gradients, keep=True)


def _draws(tensor: torch.Tensor) -> torch.Tensor:
    return torch.cuda.get_rng_state(tensor.device) if tensor.is_cuda else torch.get_rng_state()
