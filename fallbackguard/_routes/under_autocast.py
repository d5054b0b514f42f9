"""The CPU route under autocast, for torch 2.

Which dtype an op answers in depends on the ops that it is made of. So we let autocast itself run,
on the GPU's tensors, and send each op that comes out of it to the CPU.
"""

from typing import Any, List, Optional

import torch

from .. import _compat
from .._kernels.registry import ADAPTERS
from .._model.errors import FallbackError
from .._model.failures import Failure
from .._model.ops import TORCH, Args, Kwargs, Op, describe
from .._state.process import during
from . import autocast, cpu


def applies(op: Op, kwargs: Kwargs) -> bool:
    if not _compat.has_modes or op.kind != TORCH or op.below_autograd:
        return False
    if _compat.autocast_dtype() is None or op.may_write(kwargs):
        return False
    return op.qualified not in ADAPTERS and not autocast.is_special(op.name)


def rerun(op: Op, args: Args, kwargs: Kwargs, failure: Failure) -> Optional[cpu.Outcome]:
    """None if a part, such as a fused attention kernel, has no CPU version."""
    parts: List[cpu.Outcome] = []

    def on_cpu(func: Any, args: Args, kwargs: Kwargs) -> Any:
        part = Op(func._schema.name, func._op, TORCH)
        part.below_autograd = True
        call = describe(part, args, kwargs)
        if func.is_view or call.device is None:
            return func._op(*args, **kwargs)
        with torch.no_grad():
            outcome = cpu.rerun(part, args, kwargs, call, failure, None)
        parts.append(outcome._replace(result=None))
        return outcome.result

    try:
        with during(probing=True), _compat.dispatch_mode(on_cpu):
            result = op.fn(*args, **kwargs)
    except FallbackError:
        return None
    _, transfer, compute, moved = zip((None, 0.0, 0.0, 0), *parts)
    return cpu.Outcome(result, sum(transfer), sum(compute), sum(moved))
