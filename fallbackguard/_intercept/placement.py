"""The few functions that say where a tensor goes.

While a guarded callable reruns, they keep it on the CPU whatever the default device is, and note
which results it put on the CPU itself. At other times they are guarded like any other op.
"""

import contextlib
from typing import Any, Callable, Dict, Iterator

import torch

from .. import _compat
from .._compat import CPU
from .._model.errors import FallbackError
from .._model.ops import FACTORIES, TORCH, Args, Kwargs, Op
from .._routes import autocast
from .._state import process as _state
from .._state.process import thread
from . import isolation as retry
from . import wrappers
from .patches import Patches, once

METHODS = ("cpu", "cuda", "to")
_COLLECTIVES = (
    "allreduce allreduce_coalesced broadcast reduce allgather _allgather_base gather scatter "
    "reduce_scatter _reduce_scatter_base alltoall alltoall_base send recv barrier"
).split()

function_patches: Dict[str, Any] = {}


def _on_host(value: Any) -> Any:
    return CPU if isinstance(value, (str, torch.device)) else value


def _create(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return op.fn(*args, **(kwargs if "out" in kwargs else dict(kwargs, device=CPU)))


def _move(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tensor, kept = args[0], thread.kept
    if op.name == "to":
        # `x.device` gives a device object, so a string is the callable's own choice.
        asked = kwargs.get("device", args[1] if len(args) > 1 else None)
        more = dict(kwargs, device=CPU) if "device" in kwargs else kwargs
        result = op.fn(*map(_on_host, args), **more)
        stays = asked == "cpu" if isinstance(asked, str) else None if _is_dtype(asked) else False
    else:
        result, stays = tensor, op.name == "cpu"
    was_kept = any(tensor is other for other in kept)
    stays = was_kept if stays is None else stays
    if stays != was_kept and result is tensor:
        result = tensor.clone()
    if stays:
        kept.append(result)
    return result


def _is_dtype(value: Any) -> bool:
    return value is None or isinstance(value, torch.dtype)


def _patch(original: Any, name: str, in_rerun: Callable[..., Any]) -> Any:
    op = Op(f"aten::{name}", original, TORCH)
    otherwise = retry.fast_path(op)

    def call(wrapped: Any, instance: Any, args: Args, kwargs: Kwargs) -> Any:
        if thread.kept is None:
            return otherwise(wrapped, instance, args, kwargs)
        return in_rerun(op, args, kwargs)

    return wrappers.patch(original, call, name)


def _never_rerun(collective: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if thread.rerun is not None:
            raise FallbackError("it calls a distributed collective, which must not run twice")
        return collective(*args, **kwargs)

    return call


def _find(patches: Patches) -> None:
    for name in FACTORIES:
        function_patches[name] = _patch(getattr(_compat.functions, name), name, _create)
        if getattr(torch, name) is getattr(_compat.functions, name):
            patches.entry(vars(torch), name, function_patches[name])
    for name in METHODS:
        method = _patch(getattr(torch.Tensor, name), name, _move)
        patches.attribute(torch.Tensor, name, wrappers.as_method(method))
    group = getattr(torch.distributed, "ProcessGroup", None)
    for name in _COLLECTIVES:
        if group is not None and name in vars(group):
            patches.attribute(group, name, _never_rerun(getattr(group, name)))


patches = Patches(once(_find))


@contextlib.contextmanager
def around_rerun() -> Iterator[None]:
    from . import functions

    with contextlib.ExitStack() as stack:
        stack.enter_context(patches)
        if _compat.autocast_dtype():  # Then each op inside needs its casts made for it.
            stack.enter_context(functions.patches)
            stack.callback(_state.watch, stack, ())
            _state.watch(stack, autocast.names())
        yield
