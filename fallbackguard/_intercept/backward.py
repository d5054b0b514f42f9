"""The backward pass. It cannot be started again, so each op is rescued inside it.

From torch 2.0 a dispatch mode watches it. Before that, see `isolation` and `nodes`.
"""

import bisect
import functools
import itertools
import weakref
from typing import Any, Callable, Optional

import torch

from .._compat import autograd, dispatch
from .._compat.interrupts import bracket
from .._compat.modes import is_symbolic
from .._compat.tensors import is_ordinary_tensor, without_subclasses
from .._cuda.flag import require_clear
from .._model import containers, failures
from .._model.errors import FallbackError, unclaimed
from .._state.process import BackwardPass, Claim, Guard, state, thread
from . import nodes
from .patches import CAREFUL, Attribute, patches
from .table import backward_mode, table

# A guard keeps the claims of its latest calls alive itself, for outputs that leave through a hook.
RECENT_CALLS = 16
_MOST_RESULTS = 200
_CURE = (
    "A kernel launch was refused in the backward pass, where it could not be rescued. Run the "
    "forward op on the CPU, and its backward follows: force=['op'], or fallbackguard.guard(fn) on "
    "the code that calls it. For scripted code, set PYTORCH_JIT=0 first."
)


def claim(first_node: int, guard: Guard, result: Any) -> Optional[Claim]:
    """Keep the nodes that a call has just made guarded, for as long as its result's graph lives."""
    if type(result) is torch.Tensor or is_ordinary_tensor(result):
        last = [result.grad_fn]
    else:
        nearest = itertools.islice(containers.walk(result), _MOST_RESULTS)
        with without_subclasses():
            last = [value.grad_fn for value, _ in nearest if issubclass(type(value), torch.Tensor)]
    if not autograd.numbers_nodes and not any(last):
        return None
    made = Claim(range(first_node, autograd.next_node_number()), state.guard_for_backward(guard))
    for node in filter(None, last):
        node.metadata.setdefault("fallbackguard", []).append(made)
    state.claims[weakref.ref(made, state.claims.pop)] = None
    return made if autograd.numbers_nodes else None


def _has_claimed_nodes(roots: Any) -> bool:
    claims = state.live_claims()
    if not claims or not autograd.numbers_nodes:
        return bool(claims)
    spans = sorted((claim.numbers.start, claim.numbers.stop) for claim in claims)
    starts = [start for start, _ in spans]
    reaches = [0, *itertools.accumulate((stop for _, stop in spans), max)]
    numbers = (node._sequence_nr() for node in autograd.nodes_under(autograd.root_nodes(roots)))
    return any(number < reaches[bisect.bisect(starts, number)] for number in numbers)


def _watched(run: Callable[[], Any], roots: Any, also: Any) -> Any:
    if not dispatch.has_modes:
        return nodes.watch(run, roots, also)
    guards = [thread.guard, *(claim.guard for claim in state.live_claims())]
    names = {guard.backward_name.name for guard in guards if guard and guard.backward_name}
    # An option that names a callable's backward pass applies to any op in it.
    mode = backward_mode(table.quick if names.isdisjoint(state.named_ops) else table.careful)
    with_mode = functools.partial(dispatch.call_with_mode, mode, True, run)
    return patches.call_at(CAREFUL, lambda: autograd.on_this_thread(with_mode))


class EngineProxy:
    """Stands where `backward` and `grad` look for autograd's engine, however they were imported."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class _Engine(EngineProxy):
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        started = BackwardPass(
            roots=args[0] if args else kwargs["tensors"],
            keeps_graph=args[2] if len(args) > 2 else kwargs["keep_graph"],
        )

        def run() -> Any:
            return bracket(
                lambda: state.passes.update({id(started): started}),
                lambda: self._engine.run_backward(*args, **kwargs),
                lambda: state.passes.pop(id(started), None),
            )

        thread.accumulations += kwargs.get("accumulate_grad", len(args) < 5)
        if thread.rerun is not None:
            thread.rerun.before_backward()
            return thread.call(run, suspended=True)
        if thread.suspended or is_symbolic():
            return run()
        guard = state.guard()
        if not (state.scoped or guard or _has_claimed_nodes(started.roots)):
            return run()
        also = state.options().also
        inner = state.guard_for_backward(guard) if guard else None
        try:
            result = thread.call(lambda: _watched(run, started.roots, also), guard=inner)
        except Exception as error:
            failure = failures.rescuable(error, also)
            if failure is None or isinstance(error, FallbackError):
                raise
            raise unclaimed(failure, _CURE) from error
        require_clear("in the backward pass", also)
        return result


patches.attributes.append(Attribute(torch.autograd.Variable, "_execution_engine", _Engine))
