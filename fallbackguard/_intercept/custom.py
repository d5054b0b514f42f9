"""The backward pass of a custom `autograd.Function` that was applied inside a guard.

Its node is a Python object, so its failure can be caught where it is. With no twin, its `backward`
is rerun on the CPU. A twin stands for the whole callable, so there the callable is differentiated.
"""

import types
import weakref
from functools import partial
from typing import Any, Dict, List, Optional, Set

import torch

from .._compat.autograd import nodes_under, root_nodes
from .._compat.devices import CPU, is_accelerator
from .._compat.tensors import standalone
from .._cuda import copies
from .._model import containers, failures
from .._model.errors import FallbackError
from .._model.ops import Args, BackwardOp, Function, Kwargs, Op
from .._rescue import pipeline
from .._state.process import Guard, state, thread
from .patches import QUICK, Attribute, patches
from .recompute import (
    FallbackGuard,
    Gradients,
    Recomputation,
    differentiable_inputs,
    new_node,
    nodes_between,
)


def _without_code(op: Op) -> Op:
    """The callable may own its result, and Python cannot collect a cycle through the graph."""
    return op.but(fn=None, on_cpu=op.twin, bound=())


def _rerun_alone(ctx: Any, forward: Op, native: Function, gradients: Args) -> Any:
    """What the Function keeps on `ctx` is an argument like any other, which it may change."""

    def on_cpu(attributes: Dict[str, Any], *gradients: Any) -> Any:
        saved = ctx.saved_tensors
        away = [tensor for tensor in containers.tensors(saved) if is_accelerator(tensor.device)]
        saved = containers.replaced(saved, dict(zip(map(id, away), copies.copy_to(away, CPU))))
        on_host = types.SimpleNamespace(**attributes)
        on_host.saved_tensors, on_host.needs_input_grad = saved, ctx.needs_input_grad
        return ctx._forward_cls.backward(on_host, *gradients)

    whole = BackwardOp(forward, lambda _, *gradients: native(*gradients), twin=on_cpu)
    variant = (forward.variant, type(ctx).__name__)
    op = whole.but(is_users=True, relaunches_first=True, variant=variant)
    return pipeline.run(op, (vars(ctx), *gradients), {})


def _without_twin(ctx: Any, native: Function, gradients: Args) -> Any:
    try:
        return native(*gradients)
    except Exception as error:
        failure = failures.rescuable(error, state.options().also)
        if failure is None:
            raise
        raise FallbackError(
            f"The backward pass of {ctx._forward_cls.__name__} was refused, and its guard's cpu= "
            "or gpu= version cannot stand for it: a gradient enters or leaves other than by the "
            "results and the top-level arguments. Pass force=True to that guard.\n"
            f"  CUDA said: {failure.text}"
        ) from error


class TwinnedCall:
    """One call of a guard that has a twin. It adds nodes only if the call applies a Function.

    A node after the results sees their gradients, and leads to a bypass for each input. If the
    Function is refused, the bypasses make up what the inputs are still owed.
    """

    def __init__(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        self.has_function = False
        self._call: Any = (op, args, kwargs)
        # Autograd runs later nodes first, so these must be made before the call's own.
        self._bypasses: Any = []
        for tensor in differentiable_inputs(args, kwargs):
            make_up = partial(self._make_up, id(tensor))
            self._bypasses.append((tensor, *new_node([tensor], [tensor.new_empty(0)], make_up)))
        self._again: Optional[Recomputation] = None
        # These describe the backward pass that is running.
        self._gradients: Optional[Gradients] = None  # The results'.
        self._owed: Optional[Dict[int, Any]] = None  # The inputs', once the twin has given them.
        self._delivered: Dict[int, List[Any]] = {}

    def finish(self, result: Any) -> Any:
        bypasses, call, self._bypasses, self._call = self._bypasses, self._call, None, None
        every = containers.tensors(result) if self.has_function else []
        places = [index for index, tensor in enumerate(every) if tensor.requires_grad]
        outputs = [every[index] for index in places]
        if not bypasses or len({tensor.grad_fn for tensor in outputs}) != 1:
            return result  # One node of ours would tie separate results together.
        needy = [tensor for tensor in containers.tensors(call[1:]) if tensor.requires_grad]
        if len(needy) > len(bypasses):  # One is inside a container, and has no bypass.
            return result
        edges = {bypass.grad_fn.next_functions[0]: id(tensor) for tensor, bypass in bypasses}
        nodes = nodes_between(outputs, [tensor for tensor, _ in bypasses], edges)
        reached: Set[int] = set()
        for node in nodes or ():
            exits = {
                at: edges[edge] for at, edge in enumerate(node.next_functions) if edge in edges
            }
            if exits:
                node.register_hook(lambda produced, _, exits=exits: self._deliver(exits, produced))
                reached.update(exits.values())
        if not reached:
            return result
        inputs, links = zip(*[pair for pair in bypasses if id(pair[0]) in reached])
        args, kwargs = containers.replaced(call[1:], {}, copy_all=True)  # They may change later.
        self._again = Recomputation(
            _without_code(call[0]), args, kwargs, inputs=inputs, places=places
        )
        self._keys, self._empties = list(map(id, inputs)), [link.detach() for link in links]
        before = new_node(outputs, outputs)
        # A result stays the object that it is, unless it is a view, whose history cannot be set.
        bare = [t.detach_() if t._base is None else standalone(t) for t in outputs]
        seen = FallbackGuard.apply(bare, self._begin, *links, *before)
        self._last = weakref.ref(seen[0].grad_fn)
        views = {id(old): new for old, new in zip(outputs, seen) if old is not new}
        return containers.replaced(result, views)

    def _has_other_ways_in(self) -> bool:
        """Whether a gradient reaches the call's nodes other than through its results."""
        last: Any = self._last()
        *links, (first, _) = last.next_functions[: len(self._keys) + 1]
        own = set(nodes_under([first], stop=[link.next_functions[0][0] for link, _ in links]))
        roots = [node for each in list(state.passes.values()) for node in root_nodes(each.roots)]
        return not own.isdisjoint(nodes_under(roots, stop=[last]))

    def _begin(self, gradients: Gradients) -> Gradients:
        self._gradients, self._owed, self._delivered = gradients, None, {}
        return (*self._empties, *gradients)

    def run(self, ctx: Any, native: Function, gradients: Args) -> Any:
        if self._again is None or self._gradients is None:
            return _without_twin(ctx, native, gradients)
        if self._owed is None:
            found = self._again.backward(lambda: native(*gradients), self._gradients)
            if not self._again.was_recomputed:
                return found
            if self._has_other_ways_in():
                raise FallbackError(
                    "A guarded callable's backward pass was refused, and its twin cannot stand for "
                    "it: the loss uses a tensor that it made but did not return. Pass force=True."
                )
            self._owed = dict(zip(self._keys, found))
        return (None,) * len(ctx.needs_input_grad)

    def _deliver(self, exits: Dict[int, int], produced: Gradients) -> Any:
        if self._owed is not None:
            return tuple(None if at in exits else grad for at, grad in enumerate(produced))
        for at, key in exits.items():
            if self._gradients is not None and produced[at] is not None:
                self._delivered.setdefault(key, []).append(produced[at])
        return None

    def _make_up(self, key: int, _: Gradients) -> Gradients:
        self._gradients, delivered = None, self._delivered.pop(key, [])
        if state.frees_graph():
            self._again = None
        owed = self._owed.pop(key) if self._owed else None
        return [owed if owed is None or not delivered else owed - sum(delivered)]


def _backward(node: Any, guard: Guard, forward: Optional[Op], call: Any, *gradients: Any) -> Any:
    ctx = node()
    native = partial(type(ctx).apply, ctx)
    if thread.suspended or thread.rerun is not None:
        return native(*gradients)

    def run() -> Any:
        if call is not None:
            return call.run(ctx, native, gradients)
        return _rerun_alone(ctx, forward, native, gradients) if forward else native(*gradients)

    return thread.call(lambda: patches.call_at(QUICK, run), guard=guard)


def _patch_init(native: Any) -> Any:
    def init(ctx: Any) -> None:
        guard = thread.guard
        if guard is None or thread.suspended or thread.rerun or not torch.is_grad_enabled():
            return
        if getattr(ctx, "_forward_cls", FallbackGuard) is not FallbackGuard:
            if guard.twinned_call is not None:
                guard.twinned_call.has_function = True
            later = state.guard_for_backward(guard)
            given = (
                weakref.ref(ctx),
                later,
                guard.op and _without_code(guard.op),
                guard.twinned_call,
            )
            ctx.apply = partial(_backward, *given)

    return init


_NODE_CLASS = torch.autograd.function.BackwardCFunction
patches.attributes.append(Attribute(_NODE_CLASS, "__init__", _patch_init))
