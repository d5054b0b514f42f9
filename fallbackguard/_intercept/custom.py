"""The backward pass of a custom `autograd.Function` that was applied inside a guard.

Its node is a Python object, so its failure can be caught where it is. With no twin, its `backward`
is rerun on the CPU. A twin stands for the whole callable, so there the callable is differentiated.
"""

import functools
import weakref
from typing import Any, Dict, List, Optional, Tuple

import torch

from .._compat.autograd import nodes_under
from .._compat.devices import CPU, is_accelerator
from .._compat.modes import is_symbolic, is_tracing, is_transformed, saves_through_hooks
from .._compat.tensors import is_ordinary_tensor, memory_of
from .._cuda import copies
from .._model import containers
from .._model.errors import FallbackError
from .._model.ops import Args, BackwardOp, Function, Kwargs, Op
from .._rescue import pipeline
from .._state.process import Guard, state, thread
from .patches import QUICK, Attribute, patches
from .recompute import FallbackGuard, Gradients, Recomputation, freed_test, new_node


class _HostContext:
    """A Function's `ctx`, with its tensors on the CPU."""

    def __init__(self, ctx: Any) -> None:
        held = dict(vars(ctx), saved_tensors=ctx.saved_tensors)
        tensors = [tensor for tensor in containers.tensors(held) if is_accelerator(tensor.device)]
        hosts = dict(zip(map(id, tensors), copies.copy_to(tensors, CPU)))
        vars(self).update(containers.replaced(held, hosts), needs_input_grad=ctx.needs_input_grad)


def _rerun_alone(ctx: Any, forward: Op, native: Function, gradients: Args) -> Any:
    accumulations = thread.accumulations

    def on_cpu(*gradients: Any) -> Any:
        if thread.accumulations != accumulations:
            raise FallbackError("it had begun a backward pass of its own")
        return ctx._forward_cls.backward(_HostContext(ctx), *gradients)

    each_function = forward.but(variant=(forward.variant, type(ctx).__name__))
    return pipeline.run(BackwardOp(each_function, native, twin=on_cpu), gradients, {})


class TwinnedCall:
    """One call of a guard that has a twin. It adds nodes only if the call applies a Function.

    A node after the results sees their gradients, and a node before the Function leads straight to
    the inputs. If the Function is refused, that node makes up what the inputs are still owed.
    """

    def __init__(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        self._call: Any = (op, args, kwargs)
        self._link: Optional[torch.Tensor] = None
        self._again: Optional[Recomputation] = None
        self._gradients: Optional[Gradients] = None  # The results', during a backward pass.
        self._owed: Optional[List[Any]] = None  # The inputs', once the twin has given them.
        self._delivered: List[Tuple[int, torch.Tensor]] = []

    def meet_function(self) -> None:
        """Autograd runs later nodes first, so ours is made before the Function's."""
        if self._link is None and self._call:
            values = (*self._call[1], *self._call[2].values())
            needy = {id(v): v for v in values if is_ordinary_tensor(v) and v.requires_grad}
            self._inputs = inputs = list(needy.values())
            special = is_tracing() or is_symbolic() or is_transformed() or saves_through_hooks()
            if inputs and not special:
                (self._link,) = new_node(inputs, [inputs[0].new_empty(0)], self._make_up)

    def finish(self, result: Any) -> Any:
        link, call, self._link, self._call = self._link, self._call, None, None
        if link is None:
            return result
        inputs, every = vars(self).pop("_inputs"), containers.tensors(result)
        places = [index for index, tensor in enumerate(every) if tensor.requires_grad]
        outputs = [every[index] for index in places]
        memories = [memory_of(tensor) or id(tensor) for tensor in (*outputs, *inputs)]
        if not outputs or any(memories.count(memory) > 1 for memory in memories[: len(outputs)]):
            return result
        entry: Any = link.grad_fn
        edges = {edge: index for index, edge in enumerate(entry.next_functions)}
        nodes = list(nodes_under([t.grad_fn for t in outputs], stop=[node for node, _ in edges]))
        if any(hasattr(node, "variable") for node in nodes):
            return result  # It uses a tensor that needs a gradient, and is no argument.
        for node in nodes:
            exits = {
                at: edges[edge] for at, edge in enumerate(node.next_functions) if edge in edges
            }
            if exits:
                node.register_hook(functools.partial(self._deliver, exits))
        self._again = Recomputation(*call, inputs=inputs, places=places)
        self._count, self._empty = len(inputs), link.detach()
        seen = new_node([link, *outputs], outputs, self._begin)
        self._is_freed = freed_test(seen[0])
        return containers.replaced(result, dict(zip(map(id, outputs), seen)))

    def _begin(self, gradients: Gradients) -> Gradients:
        self._gradients, self._owed, self._delivered = gradients, None, []
        return (self._empty, *gradients)

    def run(self, ctx: Any, native: Function, gradients: Args) -> Any:
        if self._again is None or self._gradients is None:
            return native(*gradients)
        if self._owed is None:
            found = self._again.backward(lambda: native(*gradients), self._gradients)
            if not self._again.used_the_cpu:
                return found
            self._owed = list(found)
        return (None,) * len(ctx.needs_input_grad)

    def _deliver(self, exits: Dict[int, int], produced: Gradients, _: Any) -> Any:
        if self._owed is not None:
            return tuple(None if at in exits else grad for at, grad in enumerate(produced))
        if self._gradients is not None:
            self._delivered += [
                (exits[at], produced[at]) for at in exits if produced[at] is not None
            ]
        return None

    def _make_up(self, _: Gradients) -> Gradients:
        owed, delivered = self._owed, self._delivered
        self._gradients, self._owed, self._delivered = None, owed and [], []
        if self._is_freed():
            self._again = None
        for index, part in delivered if owed else ():
            owed[index] = owed[index] - part
        return owed or (None,) * self._count


def _backward(node: Any, guard: Guard, forward: Optional[Op], call: Any, *gradients: Any) -> Any:
    ctx = node()
    native = functools.partial(type(ctx).apply, ctx)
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
                guard.twinned_call.meet_function()
            later = state.guard_for_backward(guard)
            given = (weakref.ref(ctx), later, guard.op, guard.twinned_call)
            ctx.apply = functools.partial(_backward, *given)

    return init


_NODE_CLASS = torch.autograd.function.BackwardCFunction
patches.attributes.append(Attribute(_NODE_CLASS, "__init__", _patch_init))
