"""The CPU route under autocast, for torch 2.

Which dtype an op answers in depends on the ops that it is made of. So we let autocast itself run,
on the GPU's tensors, and send each op that comes out of it to the CPU.
"""

from typing import Any, List, Optional

import torch

from .._compat import dispatch
from .._compat.modes import autocast_dtype
from .._kernels import ADAPTERS
from .._model.calls import Call, describe
from .._model.errors import FallbackError
from .._model.failures import Failure
from .._model.ops import Args, op_for
from .._state.process import thread
from . import autocast, cpu


def applies(call: Call) -> bool:
    op = call.op
    if not dispatch.has_modes or not op.is_torchs or op.below_autograd:
        return False
    if autocast_dtype() is None or op.may_write(call.kwargs):
        return False
    return op.qualified not in ADAPTERS and not autocast.is_special(op.name)


def _on_cpu(mode: Any, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    op = op_for(dispatch.qualified_name(func), dispatch.cpp_function(func), below_autograd=True)
    call = describe(op, args, kwargs or {}) if op and not func.is_view else None
    if call is None or call.device is None:
        return dispatch.cpp_function(func)(*args, **kwargs or {})
    with torch.no_grad():
        outcome = cpu.rerun(call, mode.failure, cpu.Attempt())
    mode.parts.append(outcome._replace(result=None))
    return outcome.result


def rerun(call: Call, failure: Failure) -> Optional[cpu.Outcome]:
    """None if a part, such as a fused attention kernel, has no CPU version."""
    parts: List[cpu.Outcome] = []
    mode = dispatch.mode_class(_on_cpu)()
    mode.failure, mode.parts = failure, parts

    def run() -> Any:
        return dispatch.call_with_mode(
            mode, True, lambda: call.op.on_cpu(*call.args, **call.kwargs)
        )

    try:
        result = thread.call(run, suspended=True)
    except FallbackError:
        return None
    return cpu.Outcome(
        result,
        transfer_seconds=sum(part.transfer_seconds for part in parts),
        compute_seconds=sum(part.compute_seconds for part in parts),
        bytes_moved=sum(part.bytes_moved for part in parts),
    )
