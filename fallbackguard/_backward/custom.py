"""The `backward` of a custom `autograd.Function` that was applied inside a guard or a CPU rerun.

A Function's node is a Python object, so we give it an `apply` of ours, and catch its failure where
it is. An op that the `backward` calls is rescued by itself. For any other refused kernel in it,
which the hook has not relaunched, the turns are:

1. the `backward` itself, rerun on the CPU, if the innermost guard is of a function with no `cpu=`
   or `gpu=`, and the Function is not one that torch.compile made;
2. each guard that has a `cpu=` or `gpu=`, from the innermost, which differentiates that substitute
   in place of the whole guarded call (`substituted.py`).
"""

import types
import weakref
from functools import partial
from typing import Any, Callable, Dict

import torch

from .._compat.autograd import MIXES_PASSES, FunctionNode, function_of
from .._compat.devices import CPU, is_accelerator
from .._compat.optional_torch import is_compiled_function
from .._core import containers, cures, explain, rescue
from .._core.blame import counted
from .._core.ops import FUNCTION, Op
from .._core.patching import FAST_PATH, patching
from .._core.state import state
from .._core.thread import GUARDED, RERUN, Guard, Rerun, thread
from .._cpu import copies, round_trip
from .._errors import CannotFallBack
from .._intercept.attribute import Attribute
from .._launch.failures import FORCED
from .recompute import FallbackGuard, backward_of, without_code
from .substituted import Backward

Context = Any  # A Function's `ctx`, which is its node too.
Step = Callable[..., Any]  # Takes the node, and the gradients of the Function's results.


def _native_step(ctx: Context, *gradients: Any) -> Any:
    return type(ctx).apply(ctx, *gradients)


def _as_an_op(forward: Op, ctx: Context, backward: Backward, *gradients: Any) -> Any:
    """Call a Function's backward as an op. What it keeps on `ctx` is an argument like any other."""
    function: Any = function_of(ctx)

    def on_gpu(attributes: Dict[str, Any], *gradients: Any) -> Any:
        return backward(*gradients)

    def on_cpu(attributes: Dict[str, Any], *gradients: Any) -> Any:
        saved = ctx.saved_tensors
        away = [tensor for tensor in containers.tensors(saved) if is_accelerator(tensor.device)]
        saved = containers.replaced(saved, dict(zip(map(id, away), copies.copy_to(away, CPU))))
        on_host = types.SimpleNamespace(**attributes)
        on_host.saved_tensors = saved
        on_host.needs_input_grad = ctx.needs_input_grad
        return function.backward(on_host, *gradients)

    op = backward_of(forward, FUNCTION, on_gpu)
    op = op._replace(cpu_substitute=on_cpu, variant=type(ctx).__name__)
    return rescue.run(op, (vars(ctx), *gradients), {})


def _step_under(guard: Guard, may_rerun: bool) -> Step:
    """Return the step of a Function that is being applied under this guard."""
    own_guard, substituted_calls = state.guard_for_backward(guard), guard.substituted_calls
    forward = None
    if may_rerun and guard.function is not None and not guard.function.has_users_substitute:
        forward = without_code(guard.function)

    def under_own_guard(backward: Backward, *gradients: Any) -> Any:
        return thread.call(lambda: backward(*gradients), guard=own_guard)

    def step(ctx: Context, *gradients: Any) -> Any:
        backward: Backward = partial(_native_step, ctx)
        if thread.mode is not GUARDED:
            return backward(*gradients)
        # As in the forward pass, each guard goes round those inside it, and has its turn later.
        if forward is not None:
            backward = partial(_as_an_op, forward, ctx, backward)
        backward = partial(under_own_guard, backward)
        for call in substituted_calls:
            backward = partial(call.run_backward, ctx, backward)
        return under_own_guard(patching.call_at, FAST_PATH, partial(backward, *gradients))

    return step


def _step_on_host(device: torch.device, ctx: Context, *gradients: Any) -> Any:
    """Run the step of a Function that a CPU rerun applied. Its backward gets host tensors too."""
    rerun = Rerun(device, blocks_launches=True)
    backward = partial(_native_step, ctx, *gradients)
    run = partial(round_trip.without_launches, rerun, backward, cures.GIVE_A_CPU_SUBSTITUTE)
    try:
        return patching.call_at(FAST_PATH, lambda: thread.call(run, mode=RERUN, rerun=rerun))
    except CannotFallBack as declined:
        name = f"{type(ctx).__name__[: -len('Backward')]}.backward"
        raise counted(explain.error_for(name, FORCED, [declined], is_open=False)) from None


def _init_node(ctx: Context) -> None:
    """Give a custom Function's new node our `apply`. Patched in as every such node's `__init__`."""
    guard, rerun = thread.guard, thread.rerun
    if guard is None and rerun is None and not (MIXES_PASSES and state.scopes):
        return
    function = function_of(ctx) if torch.is_grad_enabled() else None
    if function is None or function is FallbackGuard or copies.is_ours(function):
        return
    node = weakref.ref(ctx)  # The node holds its `apply`, which must not hold the node.
    if rerun is not None:
        if rerun.blocks_launches:
            on_host = partial(_step_on_host, rerun.device)
            ctx.apply = lambda *gradients: on_host(node(), *gradients)
    elif thread.mode is GUARDED:
        step: Step = _native_step
        if guard is not None:
            # Kernels that torch.compile generated must not be given host tensors.
            step = _step_under(guard, may_rerun=not is_compiled_function(function))
            for call in guard.substituted_calls:
                call.note_function()
        ctx.apply = lambda *gradients: thread.call_step(lambda: step(node(), *gradients))


def patch() -> Attribute:
    return Attribute(FunctionNode, "__init__", lambda native: _init_node)
