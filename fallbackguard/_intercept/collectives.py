"""Patches that keep a rerun from calling a distributed collective, which must not run twice."""

from typing import Any, List

import torch

from .._model.errors import Obstacle
from .._model.ops import Function
from .._state.thread import thread
from .attribute import Attribute

_NAMES = (
    "allreduce allreduce_coalesced broadcast reduce allgather _allgather_base gather scatter "
    "reduce_scatter _reduce_scatter_base alltoall alltoall_base send recv barrier"
).split()


def _never_twice(collective: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_repeated = thread.second_run is not None and thread.second_run.is_repeating
        if thread.rerun is not None or is_repeated:
            reason = "it calls a distributed collective, which must not run twice"
            raise Obstacle(reason, is_final=True)
        return collective(*args, **kwargs)

    return call


def patches() -> List[Attribute]:
    group = getattr(torch.distributed, "ProcessGroup", object)
    return [Attribute(group, name, _never_twice) for name in _NAMES if name in vars(group)]
