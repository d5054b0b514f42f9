"""The backward pass. It cannot be started again, so each op is rescued inside it.

Patches see nothing there. From torch 2.0 a dispatch mode does; before that, see `retry`.
"""

import contextlib
import functools
from typing import Any, Callable, Dict, Tuple

import torch

from .. import _classify, _compat, _recovery, _state
from .._blame import require_clear
from .._errors import UnclaimedError, unclaimed
from .._op import TORCH
from .._state import thread
from .sites import Patches

_CURE = (
    "A kernel launch was refused in the backward pass, where it could not be rescued. Run the "
    "forward op on the CPU, and its backward follows: force=['op'], or fallbackguard.guard(fn) on "
    "the code that calls it. For scripted code, set PYTORCH_JIT=0 first."
)


def _handler(func: Any) -> Any:
    """None for a view, which launches nothing."""
    fn = getattr(func, "_op", None)
    if fn is None or getattr(func, "is_view", False):
        return None
    from .extensions import op_for  # It builds on the patches that bring us here.

    op = op_for(func._schema.name, fn)
    if op is None:
        return None
    op.below_autograd = True
    if op.kind == TORCH:
        return _recovery.fast_path(op)
    return lambda wrapped, instance, args, kwargs: _recovery.run(op, args, kwargs)


@functools.lru_cache(maxsize=None)
def _mode() -> Callable[[], Any]:
    from torch.utils._python_dispatch import TorchDispatchMode

    known: Dict[int, Tuple[Any, Any, Any]] = {}

    class EachOp(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Skipping costs time on each op, and imports torch._dynamo.

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            try:
                _, fn, handler = known[id(func)]
            except KeyError:
                _, fn, handler = known[id(func)] = (
                    func,
                    getattr(func, "_op", func),
                    _handler(func),
                )
            if handler is None:
                return fn(*args, **kwargs) if kwargs else fn(*args)
            return handler(None, None, args, kwargs or {})

    return EachOp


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
                    stack.enter_context(_mode()())
                result = self._engine.run_backward(*args, **kwargs)
        except Exception as error:
            failure = _classify.rescuable(error, _state.options().also) if guarded else None
            if failure is None or isinstance(error, UnclaimedError):
                raise
            raise unclaimed(failure, _CURE) from error
        if guarded:
            require_clear("in the backward pass", _state.options().also)
        return result


def add_to(patches: Patches) -> None:
    variable = torch.autograd.Variable
    patches.attribute(variable, "_execution_engine", _Engine(variable._execution_engine))
