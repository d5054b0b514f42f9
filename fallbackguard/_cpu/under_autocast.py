"""The CPU fallback under autocast, for torch 2.

Which dtype an op answers in depends on the ops that it is made of. So we let autocast itself run,
on the GPU's tensors, and send each op that comes out of it to the CPU.
"""

from typing import Any, List, Optional

import torch

from .._compat import dispatch
from .._compat.modes import autocast_dtype
from .._core.calls import Call, Outcome, describe
from .._core.ops import Args, Kwargs, Place, op_for
from .._core.thread import thread
from .._errors import CannotFallBack
from .._substitutes import CPU_CORRECTIONS
from . import autocast, round_trip


def applies(call: Call) -> bool:
    op = call.op
    if not dispatch.has_modes or not op.is_builtin or op.is_below_autograd:
        return False
    if autocast_dtype() is None or op.may_write(call.kwargs):
        return False
    return op.qualified not in CPU_CORRECTIONS and not autocast.is_special(op.name)


def _on_cpu(
    mode: Any, func: Any, types: object, args: Args = (), kwargs: Optional[Kwargs] = None
) -> Any:
    """Run on the CPU one op that autocast has let through."""
    fn, kwargs = dispatch.cpp_function(func), kwargs or {}
    op = op_for(dispatch.qualified_name(func), fn, place=Place.MODE)
    if op is None or func.is_view:
        return fn(*args, **kwargs)
    call = describe(op, args, kwargs)
    if call.device is None:
        return fn(*args, **kwargs)
    with torch.no_grad():
        outcome = round_trip.rerun(call)
    mode.parts.append(outcome._replace(result=None))
    return outcome.result


def rerun(call: Call) -> Optional[Outcome]:
    """Run the call's parts on the CPU. Return None if one, such as fused attention, cannot be."""
    parts: List[Outcome] = []
    mode = dispatch.mode_class(_on_cpu)()
    mode.parts = parts

    def run() -> Any:
        return dispatch.call_with_mode(
            mode, True, lambda: call.op.native(*call.args, **call.kwargs)
        )

    try:
        result = thread.call_unguarded(run)
    except CannotFallBack:
        return None
    return Outcome(
        result,
        "cpu",
        transfer_seconds=sum(part.transfer_seconds for part in parts),
        compute_seconds=sum(part.compute_seconds for part in parts),
        bytes_moved=sum(part.bytes_moved for part in parts),
    )
