"""The route that launches the refused kernel after all.

Most relaunches are made on the spot, by `_rescue/launches.py`, and the call never fails. This is
for one that an earlier route was counted on for, in vain: the call is made again, and relaunches.
"""

from .._model import explain
from .._model.errors import Obstacle
from .._state.thread import Attempt, thread
from .route import Outcome, Refused, Rescue, Route, checked


class Relaunch(Route):
    """Makes the call again, with its refused kernel relaunched."""

    title = "relaunch"

    def applies(self, rescue: Rescue) -> bool:
        failure = rescue.failure
        if failure.is_narrowable and rescue.options.prefer != "gpu" and not rescue.obstacles:
            return False  # By default, torch's own kernel waits for another route to decline.
        return failure.inner is None and (failure.can_relaunch or bool(failure.not_relaunched))

    def serve(self, rescue: Rescue) -> Outcome:
        call = rescue.call
        if not rescue.failure.can_relaunch:
            raise explain.not_relaunched(rescue.failure)
        if not rescue.changes.wrote_nothing():
            raise explain.changed_its_input(call.op)
        attempt = Attempt(call.op)
        attempt.relaunches = True

        def call_again() -> object:
            return thread.call(lambda: call.op.fn(*call.args, **call.kwargs), attempt=attempt)

        try:
            result = checked(call.op, call_again, rescue.options.also)
        except Refused as refused:
            has_written = call.op.may_write(call.kwargs)
            raise Obstacle(f"with a relaunch, {refused.reason}", is_final=has_written) from None
        return Outcome(result, "relaunch", is_recorded=True)
