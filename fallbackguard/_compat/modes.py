"""The modes that torch may be in when an op runs: tracing, transforms, hooks and autocast."""

import contextlib
import sys
from types import FrameType
from typing import Any, Callable, ContextManager, Optional, TypeVar

import torch

from .dispatch import active_modes
from .features import has, probe

T = TypeVar("T")
_C: Any = torch._C

_is_autocasting: Callable[[], bool] = probe("is_autocast_enabled", bool)
_MODE_KEYS = probe("_C._TorchDispatchModeKey")
_are_transforms_active: Callable[[], bool] = probe("_C._are_functorch_transforms_active", bool)
_forward_ad = probe("autograd.forward_ad") if has("autograd.forward_ad._current_level") else None
_top_hooks = probe("_C._autograd._top_saved_tensors_default_hooks")
_is_math_attention_on: Callable[[], bool] = probe("_C._get_math_sdp_enabled", lambda: True)
_TRACER_MODULES = ("torch.jit", "torch.jit._trace")
_STARTS_A_TRACE = frozenset(
    ["_create_function_from_trace", "_create_method_from_trace", "_create_graph_by_tracing"]
)


def is_symbolic() -> bool:
    """Whether tensors are placeholders now, as under torch.compile and torch.export."""
    if _MODE_KEYS is not None:
        return _C._get_dispatch_mode(_MODE_KEYS.FAKE) is not None
    return any(type(mode).__name__ == "FakeTensorMode" for mode in active_modes())


def is_tracing() -> bool:
    return _C._get_tracing_state() is not None


def call_untraced(fn: Callable[[], T]) -> T:
    """Call `fn` where `torch.jit.trace` does not record, so that sizes are plain numbers."""
    trace = _C._get_tracing_state()
    try:
        _C._set_tracing_state(None)
        return fn()
    finally:
        _C._set_tracing_state(trace)


def is_under_tracer() -> bool:
    """Whether `torch.jit.trace` is running, for code inside an op or after one has raised.

    torch hides the trace while an op runs, and for good once it has raised. So the stack is asked.
    """
    frame: Optional[FrameType] = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _TRACER_MODULES:
            if frame.f_code.co_name == "_check_trace":  # The check runs the model untraced.
                break
            if not _STARTS_A_TRACE.isdisjoint(frame.f_code.co_names):
                return True
        frame = frame.f_back
    return is_tracing()


def is_transformed() -> bool:
    """Whether vmap, torch.func or forward-mode AD is at work."""
    if _forward_ad is not None and _forward_ad._current_level >= 0:
        return True
    return _are_transforms_active()


def saves_through_hooks() -> bool:
    """Whether something, such as checkpointing, counts the tensors that autograd saves."""
    return _top_hooks is not None and torch.is_grad_enabled() and _top_hooks(True) is not None


def unseen_by_hooks() -> ContextManager[Any]:
    """Return a block whose saved tensors the program's hooks do not see."""
    if not saves_through_hooks():
        return contextlib.ExitStack()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def autocast_dtype() -> Optional[torch.dtype]:
    """Return the narrow dtype of CUDA's autocast, or None if that is off."""
    if not _is_autocasting():
        return None
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype("cuda")
    return getattr(torch, "get_autocast_gpu_dtype", lambda: torch.float16)()


def without_autocast() -> ContextManager[Any]:
    if hasattr(torch, "autocast"):
        return torch.autocast("cuda", enabled=False)
    return torch.cuda.amp.autocast(enabled=False)


def outside_inference_mode() -> ContextManager[Any]:
    return torch.inference_mode(False) if hasattr(torch, "inference_mode") else torch.no_grad()


def with_any_attention(fn: Callable[[], T]) -> T:
    """Call `fn` with the CPU's attention allowed. A program may have pinned one of the GPU's."""
    if _is_math_attention_on():
        return fn()
    try:
        _C._set_sdp_use_math(True)
        return fn()
    finally:
        _C._set_sdp_use_math(False)
