"""The route that stays on the GPU: the op, written in other tensor ops."""

import time
from typing import Any, Optional

from .._compat.devices import is_thread_capturing
from .._compat.interrupts import pass_on_interrupt
from .._compat.modes import autocast_dtype, is_control_flow, without_autocast
from .._kernels import GPU_SUBSTITUTES
from .._kernels.registry import GpuSubstitute
from .._model import failures
from .._model.calls import Call
from .._model.errors import Obstacle, in_one_line
from .._model.ops import (
    Args,
    Kwargs,
    Op,
)
from .._state.process import state
from .._state.thread import thread
from . import autocast, comparison
from .route import Outcome, Refused, Rescue, Route, checked


def substitute_of(op: Op) -> Optional[GpuSubstitute]:
    """Return our GPU substitute for the op, or None if we have none."""
    if op.gpu_substitute is not None:
        return GpuSubstitute(*op.gpu_substitute)
    return GPU_SUBSTITUTES.get(op.qualified)


def accepts(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether the op has a GPU substitute that can handle these arguments."""
    substitute = substitute_of(op)
    return substitute is not None and "out" not in kwargs and substitute.accepts(*args, **kwargs)


def compute(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Return the result of the op's GPU substitute, for a call that `accepts` has passed."""
    substitute = substitute_of(op)
    assert substitute is not None
    if autocast_dtype() is None:
        return substitute.compute(*args, **kwargs)
    args, kwargs = autocast.cast(op, args, kwargs)
    with without_autocast():
        return substitute.compute(*args, **kwargs)


def could_serve(call: Call) -> bool:
    """Whether a GPU substitute accepts the call, and has not been refused for a call like it."""
    if call.key in state.decisions.refused_gpu_substitutes:
        return False
    try:
        return accepts(call.op, call.args, call.kwargs)
    except Exception as error:  # The answer is only for a hint in the report.
        pass_on_interrupt(error)
        return False


def _broken(error: Exception) -> Obstacle:
    """Return the obstacle for a GPU substitute that has raised for a reason of its own."""
    obstacle = Obstacle(f"its GPU substitute raised {in_one_line(error)}")
    obstacle.is_logged = True
    return obstacle


class StandIn(Route):
    """Runs the op's GPU substitute, unless that has been refused before."""

    title = "stand-in"

    def applies(self, rescue: Rescue) -> bool:
        if substitute_of(rescue.call.op) is None or rescue.failure.kind == "oom":
            return False
        if rescue.options.prefer != "gpu" and is_thread_capturing():
            return False  # The warm-up has run on the CPU, and left the substitute unprepared.
        # A substitute checks less than a kernel does, so it must not get what the CPU has rejected.
        return all(obstacle.own_error is None for obstacle in rescue.obstacles)

    def serve(self, rescue: Rescue) -> Outcome:
        call = rescue.call
        comparison.require_no_fork(call.op, call.device)
        if call.key in state.decisions.refused_gpu_substitutes:
            raise Obstacle("its GPU substitute was refused too, in an earlier call")
        began = time.perf_counter()
        try:
            is_accepted = accepts(call.op, call.args, call.kwargs)
        except Exception as error:
            pass_on_interrupt(error)
            raise _broken(error) from None
        if not is_accepted:
            raise Obstacle("its GPU substitute cannot handle this call")

        def run() -> Any:
            return thread.call_unguarded(lambda: compute(call.op, call.args, call.kwargs))

        try:
            result = checked(call.op, run, failures.OPTIONAL_KINDS)
        except Refused as refused:
            if refused.failure.kind not in failures.SIZE_DEPENDENT:
                state.decisions.refused_gpu_substitutes.add(call.key)
            obstacle = Obstacle(f"its GPU substitute failed too: {refused.failure.text}")
        except Exception as error:
            pass_on_interrupt(error)
            if is_control_flow(error) or isinstance(error, Obstacle):
                raise
            obstacle = _broken(error)
        else:
            return Outcome(result, "gpu", compute_seconds=time.perf_counter() - began)
        # Raised out here, the obstacle holds no traceback that would keep the temporaries alive.
        raise obstacle
