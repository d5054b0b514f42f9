"""The backward pass of a guard that has a `cpu=` or `gpu=`, round a custom `Function`.

The user's substitute is for the whole guarded function, so if the Function's backward is refused,
the whole substitute is differentiated. For that we add two kinds of node to the graph:

    input ---> the call's own nodes ---> gate ---> result
      |           (the Function)          ^
      +------------> bypass --------------+

Gradients flow from right to left. The *gate* sees those of the results, and keeps them. While the
Function is healthy, a *bypass* gives nothing. If it is refused, the substitute gives each input's
whole gradient. The own nodes then give no more, and each bypass gives what its input is still
owed: the whole, less what the own nodes had delivered before the refusal.
"""

import weakref
from functools import partial
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Set, Tuple

import torch

from .._compat.autograd import Node, function_of, nodes_under, root_nodes
from .._compat.tensors import base_of, standalone
from .._core import containers, cures, explain
from .._core.blame import counted
from .._core.ops import Args, Kwargs, Op
from .._core.state import state
from .._core.thread import Guard
from .._errors import CannotFallBack, FallbackError
from .._launch import failures
from .._launch.failures import FORCED, Failure
from .recompute import (
    FallbackGuard,
    Gradients,
    Recomputation,
    differentiable_inputs,
    new_node,
    nodes_between,
    without_code,
)

Backward = Callable[..., Any]  # Takes the gradients of a custom Function's results.


class _Bypass(NamedTuple):
    """The bypass of one input."""

    input: torch.Tensor
    link: torch.Tensor  # An empty tensor, whose node is the bypass.

    def edge(self) -> Tuple[Node, int]:
        """Return the edge that leads to the input."""
        node: Node = self.link.grad_fn
        edge: Tuple[Node, int] = node.next_functions[0]
        return edge


class _Forward(NamedTuple):
    """The parts of a substituted call that are needed only until the call returns."""

    op: Op
    args: Args
    kwargs: Kwargs
    bypasses: List[_Bypass]


class SubstitutedCall:
    """One call of a guard with a substitute. It adds nodes only if the call applies a Function."""

    def __init__(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        self._has_function = False
        # Autograd runs later nodes first, so the bypasses must be made before the call's own.
        bypasses = []
        for tensor in differentiable_inputs(args, kwargs):
            (link,) = new_node([tensor], [tensor.new_empty(0)], partial(self._pay, id(tensor)))
            bypasses.append(_Bypass(tensor, link))
        self._forward: Optional[_Forward] = _Forward(op, args, kwargs, bypasses)
        self._again: Optional[Recomputation] = None  # None if the substitute cannot be used.
        self._inputs: List[int] = []  # Inputs are known by their ids, so that none is kept alive.
        self._empties: List[torch.Tensor] = []
        self._gate: Optional["weakref.ref[Node]"] = None
        # The remaining fields describe the backward pass that is running.
        self._gradients: Optional[Gradients] = None  # The results'.
        self._owed: Optional[Dict[int, Any]] = None  # The inputs', once the substitute has run.
        self._delivered: Dict[int, List[torch.Tensor]] = {}

    def note_function(self) -> None:
        self._has_function = True

    def forget_call(self) -> None:
        """Let go of the arguments, once the call has ended."""
        self._forward = None

    def finish(self, result: Any, guard: Guard) -> Any:
        """Return the call's result, behind the gate if that is needed and can be done."""
        forward = self._forward
        if forward is None or not forward.bypasses or not self._has_function:
            return result
        every = containers.tensors(result)
        places = [index for index, tensor in enumerate(every) if tensor.requires_grad]
        outputs = [every[index] for index in places]
        if len({tensor.grad_fn for tensor in outputs}) != 1:
            return result  # One gate would tie separate results together.
        given = (forward.args, forward.kwargs)
        needy = [tensor for tensor in containers.tensors(given) if tensor.requires_grad]
        if len(needy) > len(forward.bypasses):  # One is inside a container, and has no bypass.
            return result
        used = self._note_deliveries(outputs, forward.bypasses)
        if not used:
            return result

        inputs = [bypass.input for bypass in used]
        args, kwargs = containers.replaced(given, {}, copy_all=True)  # Lists may change later.
        self._again = Recomputation(without_code(forward.op), args, kwargs, inputs, places, guard)
        self._inputs = list(map(id, inputs))
        self._empties = [bypass.link.detach() for bypass in used]
        before = new_node(outputs, outputs)
        # A result stays the object that it is, unless it is a view, whose history cannot be set.
        bare = [t.detach_() if base_of(t) is None else standalone(t) for t in outputs]
        gated = FallbackGuard.apply(bare, self._open, *[bypass.link for bypass in used], *before)
        self._gate = weakref.ref(gated[0].grad_fn)
        views = {id(old): new for old, new in zip(outputs, gated) if old is not new}
        return containers.replaced(result, views)

    def _note_deliveries(
        self, outputs: List[torch.Tensor], bypasses: List[_Bypass]
    ) -> List[_Bypass]:
        """Hook each own node that leads to an input. Return those inputs' bypasses."""
        edges = {bypass.edge(): id(bypass.input) for bypass in bypasses}
        reached: Set[int] = set()
        for node in nodes_between(outputs, [bypass.input for bypass in bypasses], edges) or ():
            exits = {
                at: edges[edge] for at, edge in enumerate(node.next_functions) if edge in edges
            }
            if exits:
                node.register_hook(lambda produced, _, exits=exits: self._deliver(exits, produced))
                reached.update(exits.values())
        return [bypass for bypass in bypasses if id(bypass.input) in reached]

    def _open(self, gradients: Gradients) -> Gradients:
        """Run the gate's step: keep the results' gradients, and pass them on."""
        self._gradients = gradients
        self._owed = None
        self._delivered = {}
        return (*self._empties, *gradients)

    def run_backward(self, ctx: Any, backward: Backward, *gradients: Any) -> Any:
        if self._again is None or self._gradients is None:
            return _run_without_substitute(ctx, backward, gradients)
        if self._owed is None:
            found = self._again.backward(lambda: backward(*gradients), self._gradients)
            if not self._again.was_recomputed:
                return found
            if self._has_other_ways_in():
                why = "the loss uses a tensor that the function made but did not return"
                raise _cannot_substitute(ctx, FORCED, why)
            self._owed = dict(zip(self._inputs, found))
        return (None,) * len(ctx.needs_input_grad)

    def _has_other_ways_in(self) -> bool:
        """Return whether a gradient reaches the call's own nodes other than through the gate."""
        assert self._gate is not None
        gate: Node = self._gate()
        *bypasses, first = [node for node, _ in gate.next_functions[: len(self._inputs) + 1]]
        own = set(nodes_under([first], stop=[node.next_functions[0][0] for node in bypasses]))
        roots = [node for each in state.passes[:] for node in root_nodes(each.request.roots)]
        return not own.isdisjoint(nodes_under(roots, stop=[gate]))

    def _deliver(self, exits: Dict[int, int], produced: Gradients) -> Optional[Gradients]:
        """Note or withhold an own node's gradients. `exits` maps its edges to the inputs."""
        if self._owed is not None:
            return tuple(None if at in exits else grad for at, grad in enumerate(produced))
        for at, key in exits.items():
            if self._gradients is not None and produced[at] is not None:
                self._delivered.setdefault(key, []).append(produced[at])
        return None

    def _pay(self, key: int, _: Gradients) -> Gradients:
        """Run a bypass's step: return what the input with this id is still owed."""
        self._gradients = None
        delivered = self._delivered.pop(key, [])
        if state.frees_graph():
            self._again = None
        owed = self._owed.pop(key) if self._owed else None
        if owed is None or not delivered:
            return [owed]
        return [owed - sum(delivered)]


def _run_without_substitute(ctx: Any, backward: Backward, gradients: Args) -> Any:
    """Call a Function's backward in a graph that has no gate."""
    try:
        return backward(*gradients)
    except Exception as error:
        failure = failures.rescuable(error, state.options().also)
        if failure is None or failures.is_handled(error):
            raise
        why = "a gradient enters or leaves other than by the results and the top-level arguments"
        raise _cannot_substitute(ctx, failure, why) from error


def _cannot_substitute(ctx: Any, failure: Failure, why: str) -> FallbackError:
    function: Any = function_of(ctx)
    reason = f"it was refused, and its guard's cpu= or gpu= substitute cannot be used: {why}"
    declined = CannotFallBack(reason, cures.FORCE_THE_GUARD)
    return counted(explain.error_for(f"{function.__name__}.backward", failure, [declined]))
