"""The routes through what the user gave to `guard` as `gpu=` and `cpu=`.

A guard that has either is never served by a route of ours: its callable may be unfit for them.
"""

import time

from .._model import cures, failures
from .._model.errors import Obstacle
from .._model.ops import (
    Op,
)
from .._state.thread import Attempt
from . import cpu
from .route import Outcome, Rescue, Route


class UsersStandIn(Route):
    """Calls the guard's `gpu=` on the GPU."""

    title = "your `gpu=`"

    def applies(self, rescue: Rescue) -> bool:
        if rescue.call.op.users_gpu is None or rescue.call.device is None:
            return False
        return rescue.failure.kind != "oom" and rescue.options.prefer != "cpu"

    def serve(self, rescue: Rescue) -> Outcome:
        call, began = rescue.call, time.perf_counter()
        assert call.op.users_gpu is not None
        try:
            result = call.op.users_gpu(*call.args, **call.kwargs)
        except Exception as error:
            failure = failures.rescuable(error, rescue.options.also)
            if failure is None:
                raise
            # It may have changed its arguments by now, so nothing is tried after it.
            reason = f"its gpu= version cannot run on the GPU either ({failure.text})"
            raise Obstacle(reason, cures.PREFER_THE_CPU, is_final=True) from error
        return Outcome(result, "gpu", compute_seconds=time.perf_counter() - began)


class UsersTwin(Route):
    """Reruns the guard's `cpu=` on the CPU or, if it has only a `gpu=`, that."""

    title = "your `cpu=`"

    def applies(self, rescue: Rescue) -> bool:
        return rescue.call.op.has_users_substitute

    def serve(self, rescue: Rescue) -> Outcome:
        cpu.require_no_capture(rescue.call)
        return cpu.rerun(rescue.call, rescue.changes)

    def is_sure(self, attempt: Attempt, op: Op) -> bool:
        return op.has_users_substitute
