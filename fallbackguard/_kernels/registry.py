"""Twins, adapters and stand-ins, by their op's qualified name. Each is a pure function."""

import re
from typing import Any, Callable, Dict, Iterator, Optional, TypeVar

from .._compat.tensors import standalone

F = TypeVar("F", bound=Callable[..., Any])
Plan = Callable[[], Any]

# A stand-in works through its output in pieces of at most this many elements.
CHUNK = 2**22


def pieces(count: int, elements_each: int) -> Iterator[slice]:
    step = max(1, CHUNK // max(1, elements_each))
    return (slice(start, start + step) for start in range(0, count, step))


class Registry(Dict[str, Callable[..., Any]]):
    def of(self, *qualified: str) -> Callable[[F], F]:
        def register(fn: F) -> F:
            for name in qualified:
                if self.setdefault(name, fn) is not fn:
                    raise ValueError(f"{name} is registered twice")
            return fn

        return register


# `twin(device, *args)` does on the CPU what the op does on that device. It may return
# NotImplemented, to leave this call to the op's own CPU kernel.
TWINS = Registry()
# `adapter(run, *args)` corrects what `run`, the op's own CPU kernel, gives.
ADAPTERS = Registry()
# `stand_in(*args)` lists the ways to compute the result in other tensor ops, from the quickest. The
# list is empty if it cannot serve this call.
STAND_INS = Registry()
# pybind11 modules that have twins, by the namespace that we give them: how many arguments each of
# their functions takes. Such a module may be called anything, and is often `_ext`.
FAMILIES: Dict[str, Dict[str, int]] = {}


def recognise(docstrings: Dict[str, str]) -> Optional[str]:
    """The family that has just these functions. pybind11 lists the arguments in a docstring."""
    counts = {name: len(re.findall(r"\barg\d+:", doc)) for name, doc in docstrings.items()}
    return next((family for family, known in FAMILIES.items() if known == counts), None)


def _as_no_views(result: Any) -> Any:
    """torch forbids changing in place a view that a custom Function has returned."""
    return list(map(standalone, result)) if isinstance(result, list) else standalone(result)


def in_plain_ops(family: str, arguments: int = 0) -> Callable[[F], F]:
    """Register a function of a family, which works on any device, as its twin and its stand-in."""

    def register(fn: F) -> F:
        qualified = f"{family}::{fn.__name__}"
        FAMILIES.setdefault(family, {})[fn.__name__] = arguments or fn.__code__.co_argcount
        TWINS.of(qualified)(lambda device, *args: fn(*args))
        STAND_INS.of(qualified)(lambda *args: [lambda: _as_no_views(fn(*args))])
        return fn

    return register
