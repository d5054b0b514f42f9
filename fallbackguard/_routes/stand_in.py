"""The route that stays on the GPU: the op, written in other tensor ops."""

import functools
import time
from typing import Any, List, Optional

from .._compat.devices import is_thread_capturing
from .._compat.interrupts import pass_on_interrupt
from .._compat.modes import autocast_dtype, is_control_flow, without_autocast
from .._kernels import GPU_SUBSTITUTES
from .._kernels.registry import Plan
from .._model import failures
from .._model.calls import Call
from .._model.errors import Obstacle, in_one_line
from .._model.ops import Args, Kwargs, Op, Plans
from .._state.process import state
from .._state.thread import thread
from . import autocast, comparison
from .route import Outcome, Refused, Rescue, Route, checked


def stand_in_of(op: Op) -> Optional[Plans]:
    return op.plans or GPU_SUBSTITUTES.get(op.qualified)


def plans_for(op: Op, args: Args, kwargs: Kwargs) -> List[Plan]:
    """The ways in which our stand-in could compute this call's result, from the quickest."""
    stand_in = stand_in_of(op)
    if stand_in is None or "out" in kwargs:
        return []
    plans = stand_in(*args, **kwargs)
    if autocast_dtype() is None:
        return plans

    def after_casts(place: int) -> Any:
        cast_args, cast_kwargs = autocast.cast(op, args, kwargs)
        with without_autocast():
            return stand_in(*cast_args, **cast_kwargs)[place]()

    return [functools.partial(after_casts, place) for place in range(len(plans))]


def could_serve(call: Call) -> bool:
    """Whether the stand-in has a plan for the call that has not been refused."""
    try:
        count = len(plans_for(call.op, call.args, call.kwargs))
    except Exception as error:  # This is only for a hint in the report.
        pass_on_interrupt(error)
        return False
    return any((call.key, place) not in state.decisions.refused_plans for place in range(count))


def _broken(error: Exception) -> Obstacle:
    """The obstacle for a stand-in that has raised for a reason of its own."""
    obstacle = Obstacle(f"its stand-in raised {in_one_line(error)}")
    obstacle.is_logged = True
    return obstacle


class StandIn(Route):
    """Tries each plan of the op's stand-in that has not been refused before."""

    title = "stand-in"

    def applies(self, rescue: Rescue) -> bool:
        if stand_in_of(rescue.call.op) is None or rescue.failure.kind == "oom":
            return False
        if rescue.options.prefer != "gpu" and is_thread_capturing():
            return False  # The warm-up has run on the CPU, and left the stand-in unprepared.
        # A stand-in checks less than a kernel does, so it must not get what the CPU has rejected.
        return all(obstacle.own_error is None for obstacle in rescue.obstacles)

    def serve(self, rescue: Rescue) -> Outcome:
        call = rescue.call
        comparison.require_no_fork(call.op, call.device)
        began = time.perf_counter()
        try:
            plans = plans_for(call.op, call.args, call.kwargs)
        except Exception as error:
            pass_on_interrupt(error)
            raise _broken(error) from None
        obstacle = Obstacle("its stand-in cannot serve this call")
        for place, plan in enumerate(plans):
            if (call.key, place) in state.decisions.refused_plans:
                continue
            run = functools.partial(thread.call_unguarded, plan)
            try:
                result = checked(call.op, run, failures.OPTIONAL_KINDS)
            except Refused as refused:
                if refused.failure.kind not in failures.SIZE_DEPENDENT:
                    state.decisions.refused_plans.add((call.key, place))
                obstacle = Obstacle(f"its stand-in failed too: {refused.failure.text}")
            except Exception as error:
                pass_on_interrupt(error)
                if is_control_flow(error) or isinstance(error, Obstacle):
                    raise
                obstacle = _broken(error)
                rescue.obstacles.append(obstacle)  # It is logged even if the next plan serves.
            else:
                return Outcome(result, "gpu", compute_seconds=time.perf_counter() - began)
        if obstacle.is_logged:
            rescue.obstacles.remove(obstacle)
        raise obstacle
