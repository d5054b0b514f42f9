"""Our own route to the CPU: when it applies, and which of its two ways a call takes."""

from .._compat.modes import is_under_tracer
from .._kernels import CPU_SUBSTITUTES
from .._model import cures
from .._model.errors import Obstacle
from .._model.ops import (
    PYBIND11,
    Op,
)
from .._state.thread import Attempt
from . import comparison, cpu, under_autocast
from .route import Outcome, Rescue, Route


def has_cpu_route(op: Op) -> bool:
    return op.qualified in CPU_SUBSTITUTES if op.kind is PYBIND11 else not op.has_users_substitute


class OnCpu(Route):
    """Reruns the op, or a twin that we ship, on the CPU."""

    title = "CPU"

    def applies(self, rescue: Rescue) -> bool:
        op, failure = rescue.call.op, rescue.failure
        if op.runs_users_code and failure.inner is not None and failure.inner.is_builtin:
            return False
        return has_cpu_route(op) and not failure.is_in_compiled_code

    def serve(self, rescue: Rescue) -> Outcome:
        call = rescue.call
        cpu.require_no_capture(call)
        if call.device is None and call.op.cpu_substitute is None:
            raise Obstacle("none of its arguments is a tensor on the GPU", cures.WRAP_THE_CALL)
        if call.op.runs_users_code and rescue.failure.is_on_own_thread:
            reason = "it launches from a thread of its own, where a rerun's launches cannot be held"
            raise Obstacle(reason, cures.WRAP_THE_CALL)
        comparison.require_no_fork(call.op, call.device)
        outcome = under_autocast.rerun(call) if under_autocast.applies(call) else None
        return outcome or cpu.rerun(call, rescue.changes)

    def is_sure(self, attempt: Attempt, op: Op) -> bool:
        if op.writes:
            return False
        return has_cpu_route(op) and not is_under_tracer()
