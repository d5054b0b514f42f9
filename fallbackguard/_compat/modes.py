"""The modes that torch may be in when an op runs: tracing, transforms, hooks and autocast."""

import contextlib
import sys
from typing import Any, Callable, ContextManager, Optional, TypeVar

import torch

from .interrupts import bracket

T = TypeVar("T")
_torch: Any = torch
_C: Any = torch._C

# torch.compile replaces this function's result as it traces, so it is bound as it is.
is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)
_is_autocasting = getattr(torch, "is_autocast_enabled", bool)


def is_symbolic() -> bool:
    """Whether tensors are placeholders now, as under torch.compile and torch.export."""
    keys = getattr(_C, "_TorchDispatchModeKey", None)
    if keys is not None:
        return _C._get_dispatch_mode(keys.FAKE) is not None
    depth = getattr(_C, "_len_torch_dispatch_stack", int)()
    modes = (_C._get_dispatch_stack_at(place) for place in range(depth))
    return any(type(mode).__name__ == "FakeTensorMode" for mode in modes)


def is_tracing() -> bool:
    return _C._get_tracing_state() is not None


def is_transformed() -> bool:
    """Whether vmap, torch.func or forward-mode AD is at work."""
    forward_ad = sys.modules.get("torch.autograd.forward_ad")
    return (
        getattr(forward_ad, "_current_level", -1) >= 0
        or getattr(_C, "_are_functorch_transforms_active", bool)()
    )


def saves_through_hooks() -> bool:
    """Whether something, such as checkpointing, counts the tensors that autograd saves."""
    top = getattr(getattr(_C, "_autograd", None), "_top_saved_tensors_default_hooks", None)
    return top is not None and torch.is_grad_enabled() and top(True) is not None


def unseen_by_hooks() -> ContextManager[Any]:
    if not saves_through_hooks():
        return contextlib.ExitStack()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def is_control_flow(error: BaseException) -> bool:
    """Checkpointing raises from inside an op to stop a recomputation early."""
    return type(error).__name__ == "_StopRecomputationError"


def autocast_dtype() -> Optional[torch.dtype]:
    if not _is_autocasting():
        return None
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype("cuda")
    return getattr(torch, "get_autocast_gpu_dtype", lambda: torch.float16)()


def without_autocast() -> ContextManager[Any]:
    if hasattr(torch, "autocast"):
        return torch.autocast("cuda", enabled=False)
    return _torch.cuda.amp.autocast(enabled=False)


def outside_inference_mode() -> ContextManager[Any]:
    return torch.inference_mode(False) if hasattr(torch, "inference_mode") else torch.no_grad()


def hide_from_compiler(function: Any) -> None:
    """Between its graphs, torch.compile would compile our frames as if they were the model's."""
    frames = getattr(getattr(_C, "_dynamo", None), "eval_frame", None)
    if frames is not None and hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    elif frames is not None:
        frames.skip_code(function.__code__)


def with_any_attention(fn: Callable[[], T]) -> T:
    """A program may have pinned attention to a backend that only the GPU has."""
    if getattr(_C, "_get_math_sdp_enabled", lambda: True)():
        return fn()
    return bracket(lambda: _C._set_sdp_use_math(True), fn, lambda: _C._set_sdp_use_math(False))
