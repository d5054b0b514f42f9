"""The route that stays on the GPU: the op, written in other tensor ops."""

import time
from typing import Any, Callable, Optional, cast

from .._compat.modes import autocast_dtype, without_autocast
from .._cuda.flag import flag
from .._kernels import STAND_INS
from .._model import containers, failures
from .._model.calls import Call
from .._model.ops import Function
from .._state.process import state, thread
from . import autocast
from .cpu import Attempt, Outcome


def find(call: Call) -> Optional[Callable[[], Any]]:
    """A function that computes the call's result, if a stand-in can serve it."""
    stand_in = STAND_INS.get(call.op.qualified)
    if stand_in is None or "out" in call.kwargs or call.key in state.decisions.failed_stand_ins:
        return None
    try:
        compute = stand_in(*call.args, **call.kwargs)
    except (TypeError, ValueError, AttributeError):  # The op itself will say what is wrong.
        return None
    if compute is None or autocast_dtype() is None:
        return compute

    def after_casts() -> Any:
        args, kwargs = autocast.cast(call.op, call.args, call.kwargs)
        with without_autocast():
            return stand_in(*args, **kwargs)()

    return after_casts


def run(call: Call, compute: Callable[[], Any]) -> Optional[Outcome]:
    """None if it fails too. Bad arguments then get torch's own message from the CPU route."""
    began = time.perf_counter()
    try:
        result = thread.call(compute, suspended=True)
    except Exception as error:
        failure = failures.rescuable(error, failures.OPTIONAL_KINDS)
    else:
        failure = flag.take(failures.OPTIONAL_KINDS) if flag.is_set else None
        if failure is None:
            return Outcome(result, route="gpu", compute_seconds=time.perf_counter() - began)
    if failure and failure.kind not in failures.SIZE_DEPENDENT:
        state.decisions.failed_stand_ins.add(call.key)
    return None


def run_users(call: Call, attempt: Attempt) -> Outcome:
    """What was given as `gpu=`. It may change its arguments, so nothing is tried after it."""
    began, stand_in = time.perf_counter(), cast(Function, call.op.stand_in)
    args, kwargs = call.args, call.kwargs
    if attempt.substitutes:
        args, kwargs = containers.replaced((args, kwargs), attempt.substitutes)
    result = stand_in(*args, **kwargs)
    return Outcome(result, route="gpu", compute_seconds=time.perf_counter() - began)
