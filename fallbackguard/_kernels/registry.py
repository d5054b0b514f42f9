"""Twins, adapters and stand-ins, by their op's qualified name. All take the op's arguments."""

from typing import Any, Callable, Dict, Optional, TypeVar

from .. import _compat
from .._model.ops import Args, Kwargs, Op
from .._routes import autocast

F = TypeVar("F", bound=Callable[..., Any])

# A twin returns the result, or NotImplemented to leave this call to the op's own CPU kernel.
TWINS: Dict[str, Callable[..., Any]] = {}
# An adapter is given, first, a function that runs the op's own CPU kernel.
ADAPTERS: Dict[str, Callable[..., Any]] = {}
# A planner returns a function that computes the result, or None if it cannot serve this call.
_PLANNERS: Dict[str, Callable[..., Any]] = {}

# A stand-in works through its output in pieces of at most this many elements.
CHUNK = 2**22


def _registering(table: Dict[str, Callable[..., Any]]) -> Callable[..., Callable[[F], F]]:
    def names(*qualified: str) -> Callable[[F], F]:
        def register(fn: F) -> F:
            table.update(dict.fromkeys(qualified, fn))
            return fn

        return register

    return names


twin_of = _registering(TWINS)
adapter_of = _registering(ADAPTERS)
stand_in_for = _registering(_PLANNERS)


def stand_in(op: Op, args: Args, kwargs: Kwargs) -> Optional[Callable[[], Any]]:
    planner = _PLANNERS.get(op.qualified)
    if planner is None or "out" in kwargs:
        return None
    try:
        plan = planner(*args, **kwargs)
    except (TypeError, ValueError, AttributeError):  # The op itself will say what is wrong.
        return None
    if plan is None or _compat.autocast_dtype() is None:
        return plan

    def after_casts() -> Any:
        cast_args, cast_kwargs = autocast.cast(op, args, kwargs)
        with _compat.without_autocast():
            return planner(*cast_args, **cast_kwargs)()

    return after_casts
