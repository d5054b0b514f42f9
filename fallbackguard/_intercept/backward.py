"""The backward pass. It cannot be started again, so each op is rescued inside it.

Patches see nothing there. From torch 2.0 a dispatch mode does; before that, see `retry`.
"""

import contextlib
from typing import Any, Callable, Dict, Tuple

import torch

from .. import _compat
from .._cuda.flag import require_clear
from .._model import failures as _classify
from .._model.errors import FallbackError, unclaimed
from .._model.ops import Args, Kwargs, op_for
from .._rescue import pipeline as _recovery
from .._state import process as _state
from .._state.process import thread
from .patches import Patches

_CURE = (
    "A kernel launch was refused in the backward pass, where it could not be rescued. Run the "
    "forward op on the CPU, and its backward follows: force=['op'], or fallbackguard.guard(fn) on "
    "the code that calls it. For scripted code, set PYTORCH_JIT=0 first."
)


_handlers: Dict[int, Tuple[Any, Callable[..., Any]]] = {}


def _handler(func: Any) -> Callable[..., Any]:
    fn = getattr(func, "_op", func)
    launches = fn is not func and not getattr(func, "is_view", False)
    op = op_for(func._schema.name, fn) if launches else None
    if op is None:
        return lambda wrapped, instance, args, kwargs: fn(*args, **kwargs)
    op.below_autograd = True
    return _recovery.fast_path(op)


def _each_op(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if id(func) not in _handlers:
        _handlers[id(func)] = (func, _handler(func))
    return _handlers[id(func)][1](None, None, args, kwargs)


class _Engine:
    """Stands where `backward` and `grad` look for autograd's engine, however they were imported."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if thread.rerun is not None or _compat.is_symbolic():
            return self._engine.run_backward(*args, **kwargs)
        guarded = _state.scoped is not None
        try:
            with contextlib.ExitStack() as stack:
                if _compat.has_modes and (guarded or _state.simulate):
                    stack.enter_context(_compat.one_backward_thread())
                    stack.enter_context(_compat.dispatch_mode(_each_op))
                result = self._engine.run_backward(*args, **kwargs)
        except Exception as error:
            failure = _classify.rescuable(error, _state.options().also) if guarded else None
            if failure is None or isinstance(error, FallbackError):
                raise
            raise unclaimed(failure, _CURE) from error
        if guarded:
            require_clear("in the backward pass", _state.options().also)
        return result


def add_to(patches: Patches) -> None:
    variable = torch.autograd.Variable
    patches.attribute(variable, "_execution_engine", _Engine(variable._execution_engine))
