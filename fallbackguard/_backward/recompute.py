"""Rescuing a backward step by running its forward op again, and the nodes for that."""

import functools
from typing import Any, Callable, Dict, Iterable, List, NoReturn, Optional, Sequence, Tuple

import torch

from .._compat import modes
from .._compat.autograd import MIXES_PASSES, Node, leave_missing_gradients, nodes_under
from .._compat.devices import is_accelerator
from .._compat.tensors import (
    identity_of,
    is_plain_memory,
    is_subclass,
    memory_of,
    standalone,
    version,
)
from .._core import containers, cures, explain, on_gpu, rescue
from .._core.ops import BACKWARD_STEP, Args, Function, Kind, Kwargs, Op, Place
from .._core.state import state
from .._core.thread import Guard, thread
from .._cpu import round_trip
from .._errors import CannotFallBack
from .._substitutes.same_gradient import remake_for
from . import data_writes

Gradients = Sequence[Any]  # Each is a tensor, or None.


class FallbackGuard(torch.autograd.Function):
    """A node of ours, whose step is any function. Its name is what a `grad_fn` shows."""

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
    """Return aliases of the outputs, whose history is one node that leads to the inputs."""
    return tuple(FallbackGuard.apply(list(map(standalone, outputs)), backward, *inputs))


def differentiable_inputs(args: Args, kwargs: Kwargs) -> List[torch.Tensor]:
    """Return the arguments that need a gradient, or none if our nodes would be in torch's way."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    if any(map(is_subclass, tensors)):
        return []
    inputs = list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())
    if not inputs or not is_accelerator(inputs[0].device) or not all(map(is_plain_memory, inputs)):
        return []
    special = (modes.is_tracing, modes.is_symbolic, modes.is_transformed, modes.saves_through_hooks)
    return [] if any(check() for check in special) else inputs


def nodes_between(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    input_edges: Iterable[Tuple[Node, int]],
) -> Optional[List[Node]]:
    """Return a call's piece of the graph, or None if it cannot be put behind a node of ours."""
    if not all(is_plain_memory(t) and not is_subclass(t) and t.grad_fn for t in outputs):
        return None
    # Outputs that are views of an input, or of each other, must stay so for autograd.
    memories = [identity_of(tensor) for tensor in outputs]
    if len(set(memories)) < len(memories) or set(memories).intersection(map(identity_of, inputs)):
        return None
    nodes = []
    for node in nodes_under([t.grad_fn for t in outputs], stop=[node for node, _ in input_edges]):
        if hasattr(node, "variable"):  # A tensor that needs a gradient, and is no argument.
            return None
        nodes.append(node)
    return nodes


def differentiate(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    gradients: Gradients,
    keep: bool,
) -> Gradients:
    """Return the inputs' gradients, given the outputs'. With `keep`, the graph is not freed."""
    pairs = [(out, grad) for out, grad in zip(outputs, gradients) if grad is not None]
    if not pairs:
        return (None,) * len(inputs)
    run: Callable[[], Gradients] = functools.partial(
        torch.autograd.grad,
        [out for out, _ in pairs],
        inputs,
        [grad for _, grad in pairs],
        retain_graph=keep,
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    return thread.call(run, may_get_other_steps=True) if MIXES_PASSES else run()


def with_others(args: Args, kwargs: Kwargs, others: Dict[int, Any]) -> Tuple[Args, Kwargs]:
    """Return the arguments, each replaced by what `others` has for its id."""
    args = tuple(others.get(id(value), value) for value in args)
    return args, {name: others.get(id(value), value) for name, value in kwargs.items()}


def _gone(*args: object, **kwargs: object) -> NoReturn:
    raise AssertionError("a backward step has called its forward op's code")


def without_code(op: Op) -> Op:
    """Return a guarded function's op without the function itself, for the graph to keep.

    The function may own its result, and Python cannot collect a cycle through the graph.
    """
    return op._replace(fn=_gone, native=_gone, bound=())


def backward_of(forward: Op, kind: Kind, fn: Function) -> Op:
    """Return the op for the backward step of another op."""
    name, qualified = forward.names.backward()
    op = Op(kind, qualified, name, fn, fn, Place.BACKWARD, variant=forward.variant, forward=forward)
    return op._replace(has_users_substitute=forward.has_users_substitute)


class Recomputation:
    """One forward call, kept so that its gradients can be computed by running it again.

    `inputs` are among its arguments, and `places` index its results. `guard` is the one that it
    ran under.
    """

    def __init__(
        self,
        op: Op,
        args: Args,
        kwargs: Kwargs,
        inputs: Sequence[torch.Tensor],
        places: List[int],
        guard: Optional[Guard],
    ) -> None:
        self._op = op
        self._args = args
        self._kwargs = kwargs
        self._inputs = tuple(inputs)
        self._places = places
        self._picks: Optional[Tuple[torch.Tensor, ...]] = None
        # A convolution's own step reads its weights as they are by then, as a recomputed one does.
        watched = containers.tensors(args[:1]) if op.facts.is_convolution else inputs
        self._watched = [(tensor, data_writes.watch(tensor)) for tensor in watched]
        self._versions = self._read_versions()
        self._guard = state.guard_for_backward(guard)
        self.was_recomputed = False  # In the latest call of `backward`.

    def remake_first_argument(self, picks: Sequence[torch.Tensor]) -> None:
        """Treat the first argument as a placeholder. See `_substitutes/same_gradient.py`."""
        self._picks = tuple(picks)
        self._versions = self._read_versions()

    def _read_versions(self) -> List[object]:
        """Return values that change when an argument is written to, or is given new data."""
        values = (*self._args, *self._kwargs.values(), *(self._picks or ()))
        versions = [version(value) for value in values if isinstance(value, torch.Tensor)]
        return [versions, [(memory_of(t), writes.count()) for t, writes in self._watched]]

    def backward(self, on_device: Callable[[], Any], gradients: Gradients) -> Any:
        """Return what `on_device()` gives or, if that is refused, the gradients by a fallback."""
        self.was_recomputed = False
        op = backward_of(self._op, BACKWARD_STEP, lambda *args, **kwargs: on_device())
        op = op._replace(
            cpu_substitute=functools.partial(self._differentiate, self._compute_on_cpu)
        )
        if self._op.users_gpu is not None:
            op = op._replace(users_gpu=functools.partial(self._differentiate, self._op.users_gpu))
        elif self._op.is_builtin and on_gpu.substitute_of(self._op) is not None:
            pair = (self._gpu_substitute_accepts, self._differentiate_gpu_substitute)
            op = op._replace(gpu_substitute=pair)
        kwargs = self._kwargs_with(gradients)
        return thread.call(lambda: rescue.run(op, self._args, kwargs), guard=self._guard)

    def on_device(self, gradients: Gradients) -> Gradients:
        """Recompute the inputs' gradients, for when the call's own nodes are of no more use."""
        return self._differentiate(self._op.fn, *self._args, **self._kwargs_with(gradients))

    def _kwargs_with(self, gradients: Gradients) -> Kwargs:
        """Add the step's other tensors to the arguments, so that a fallback moves them too."""
        return dict(self._kwargs, _step=(self._inputs, tuple(gradients), self._picks))

    def _compute_on_cpu(self, *args: Any, **kwargs: Any) -> Any:
        return round_trip.compute(self._op, args, kwargs, self._inputs[0].device)

    def _gpu_substitute_accepts(self, *args: Any, _step: Any, **kwargs: Any) -> bool:
        return on_gpu.accepts(self._op, args, kwargs)

    def _differentiate_gpu_substitute(self, *given: Any, **named: Any) -> Gradients:
        """Return the inputs' gradients through the forward op's GPU substitute."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            # The copies of the arguments may differ from them, in layout or in `requires_grad`.
            if not on_gpu.accepts(self._op, args, kwargs):
                raise CannotFallBack("its GPU substitute cannot handle this call")
            return on_gpu.compute(self._op, args, kwargs)

        return self._differentiate(forward, *given, **named)

    def _differentiate(
        self, _forward: Function, *args: Any, _step: Any, **kwargs: Any
    ) -> Gradients:
        """Run the forward op or a substitute for it, and return the inputs' gradients."""
        self.was_recomputed = True
        cure = cures.force_both_passes(explain.force_option(self._op))
        if self._read_versions() != self._versions:
            raise CannotFallBack(
                "its input was changed after the forward pass", cure, is_final=True
            )
        inputs, gradients, picks = _step
        # Copies, so that running statistics are not updated a second time.
        given = (args, kwargs, inputs)
        fresh = {id(tensor): tensor.clone() for tensor in containers.tensors(given)}
        remake = None if picks is None else remake_for(self._op.qualified)
        if remake is not None:
            fresh[id(args[0])] = remake(picks, *args)
        args, kwargs, inputs = containers.replaced(given, fresh)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        rng_state = _rng_state(inputs[0])
        with torch.enable_grad():
            every = containers.tensors(_forward(*args, **kwargs))
        if not torch.equal(rng_state, _rng_state(inputs[0])):
            raise CannotFallBack("it draws random numbers, so it cannot be recomputed", cure)
        outputs = [every[index] for index in self._places]
        if not all(output.requires_grad for output in outputs):
            raise CannotFallBack("its substitute is not differentiable")
        gradients = [g if g is None else g.to(out.dtype) for g, out in zip(gradients, outputs)]
        return differentiate(outputs, inputs, gradients, keep=True)


def _rng_state(tensor: torch.Tensor) -> torch.Tensor:
    """Return the state of the generator that an op on this tensor would use."""
    return torch.cuda.get_rng_state(tensor.device) if tensor.is_cuda else torch.get_rng_state()
