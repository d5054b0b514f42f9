"""The route that stays on the GPU: the op, written in other tensor ops."""

import functools
import time
from typing import Any, Dict, List, Optional, cast

from .._compat.modes import autocast_dtype, without_autocast
from .._cuda.flag import flag
from .._kernels import STAND_INS
from .._kernels.registry import Plan
from .._model import containers, failures
from .._model.calls import Call
from .._model.errors import FallbackError
from .._model.ops import Args, Function, Kwargs, Op
from .._state.process import state, thread
from . import autocast
from .cpu import Attempt, Outcome


def plans_for(op: Op, args: Args, kwargs: Kwargs) -> List[Plan]:
    make = op.plans or STAND_INS.get(op.qualified)
    if make is None or "out" in kwargs:
        return []
    try:
        plans = make(*args, **kwargs)
    except (TypeError, ValueError, AttributeError):  # The op itself will say what is wrong.
        return []
    if autocast_dtype() is None:
        return plans

    def after_casts(place: int) -> Any:
        cast_args, cast_kwargs = autocast.cast(op, args, kwargs)
        with without_autocast():
            return make(*cast_args, **cast_kwargs)[place]()

    return [functools.partial(after_casts, place) for place in range(len(plans))]


def find(call: Call) -> Dict[int, Plan]:
    """The ways to compute the call's result that have not been refused, each under its place."""
    plans, failed = plans_for(call.op, call.args, call.kwargs), state.decisions.failed_stand_ins
    return {place: plan for place, plan in enumerate(plans) if (call.key, place) not in failed}


def run(call: Call, plans: Dict[int, Plan]) -> Optional[Outcome]:
    """None if they fail too. Bad arguments then get torch's own message from the CPU route."""
    began = time.perf_counter()
    for place, plan in plans.items():
        try:
            result = thread.call(plan, suspended=True)
        except Exception as error:
            failure = failures.rescuable(error, failures.OPTIONAL_KINDS) or failures.vague(error)
            failure = flag.take(failures.OPTIONAL_KINDS) or failure if flag.is_set else failure
        else:
            failure = flag.take(failures.OPTIONAL_KINDS) if flag.is_set else None
            if failure is None:
                return Outcome(result, route="gpu", compute_seconds=time.perf_counter() - began)
        if failure and failure.kind not in failures.SIZE_DEPENDENT:
            state.decisions.failed_stand_ins.add((call.key, place))
    return None


def run_users(call: Call, attempt: Attempt) -> Outcome:
    """What was given as `gpu=`. It may change its arguments, so nothing is tried after it."""
    began, stand_in = time.perf_counter(), cast(Function, call.op.stand_in)
    args, kwargs = call.args, call.kwargs
    if attempt.substitutes:
        args, kwargs = containers.replaced((args, kwargs), attempt.substitutes)
    try:
        result = stand_in(*args, **kwargs)
    except Exception as error:
        failure = failures.rescuable(error, state.options().also)
        if failure is None:
            raise
        raise FallbackError(
            f"{call.op.name} cannot run on the GPU, and neither can its gpu= version. Pass "
            f'prefer="cpu" to its guard.\n  CUDA said: {failure.text}'
        ) from error
    return Outcome(result, route="gpu", compute_seconds=time.perf_counter() - began)
