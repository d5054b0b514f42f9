"""The backward pass. It cannot be started again, so each op is rescued inside it.

From torch 2.0 `dispatched` watches it. Before that, see `isolation` and `nodes`.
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
from .._cuda.watch import watch
from .._model import containers, cures, failures
from .._model.errors import FallbackError, unclaimed
from .._rescue import blame
from .._state.process import BackwardPass, Claim, Guard, state, thread
from . import dispatched, nodes
from .patches import CAREFUL, Attribute, patches

# A guard keeps the claims of its latest calls alive itself, for outputs that leave through a hook.
RECENT_CALLS = 16
_MOST_RESULTS = 200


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


def _watched(run: Callable[[], Any], roots: Any, also: Any, makes_graph: bool) -> Any:
    if not dispatch.has_modes:
        return nodes.watch(run, roots, also)
    guards = [thread.guard, *(claim.guard for claim in state.live_claims())]
    names = {guard.backward_name.name for guard in guards if guard and guard.backward_name}
    # An option that names a callable's backward pass applies to any op in it.
    is_careful = not names.isdisjoint(state.named_ops)
    watched = functools.partial(dispatched.watching, run, is_careful, makes_graph)
    return patches.call_at(CAREFUL, lambda: autograd.on_this_thread(watched))


def _note_pass(key: int, started: Optional[BackwardPass]) -> None:
    if started is None:
        state.passes.pop(key, None)
    else:
        state.passes[key] = started
    watch.trust_threads(bool(state.passes))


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
            where=state.users_line(),
        )

        def run() -> Any:
            return bracket(
                lambda: _note_pass(id(started), started),
                lambda: self._engine.run_backward(*args, **kwargs),
                lambda: _note_pass(id(started), None),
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
        makes_graph = args[3] if len(args) > 3 else kwargs["create_graph"]
        inner = state.guard_for_backward(guard) if guard else None
        watched = functools.partial(_watched, run, started.roots, also, makes_graph)
        name = "the backward pass"
        try:
            try:
                result = thread.call(watched, guard=inner)
            except Exception as error:
                failure = failures.rescuable(error, also)
                if failure is None or isinstance(error, FallbackError):
                    raise
                function = cures.function_in(error)
                name = f"{function.__name__}.backward" if function else name
                cure = cures.for_function(function) if function else cures.ANY_STEP
                place = f"the backward pass, in {name}" if function else name
                what = f"A kernel launch was refused in {place}, where it could not be rescued."
                raise unclaimed(failure, f"{what} {cure}") from error
            require_clear("in the backward pass", also)
        except Exception as error:
            blame.count_failure(name, error)
            raise
        return result


patches.attributes.append(Attribute(torch.autograd.Variable, "_execution_engine", _Engine))
