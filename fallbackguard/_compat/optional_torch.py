"""What we ask of torch in code that also serves a program without it. Nothing here loads torch."""

import sys
import traceback
from types import FrameType
from typing import Any

EVAL_FRAME = "torch._dynamo.eval_frame"


def has_torch() -> bool:
    """Whether the program has imported torch."""
    return sys.modules.get("torch") is not None


def cuda_started() -> bool:
    """Whether torch is using CUDA. It is not in a forked child, where it cannot be."""
    cuda: Any = sys.modules.get("torch.cuda")
    if not getattr(cuda, "_initialized", False):
        return False
    return not getattr(cuda, "_is_in_bad_fork", bool)()


def is_in_backward_step() -> bool:
    if not has_torch():
        return False
    from .autograd import running_node

    return running_node() is not None


def calls_cpp(frame: FrameType) -> bool:
    """Whether this is a frame from which torch's dispatcher or autograd's engine is called."""
    if not has_torch():
        return False
    from .autograd import CALLERS_OF_CPP, call_engine

    return frame.f_code is call_engine.__code__ or frame.f_globals.get("__name__") in CALLERS_OF_CPP


def came_through_compiled_code(error: BaseException) -> bool:
    """Whether the exception came from what `torch.compile` or `resuming_compiler` returned."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        frame.f_globals.get("__name__") == EVAL_FRAME
        or frame.f_code.co_name == "call_with_compiler"
        for frame in frames
    )


def is_compiled_function(function: Any) -> bool:
    """Whether a custom `Function` is one that holds a compiled backward pass."""
    return str(function.__module__).startswith(("torch._functorch", "torch._inductor"))
