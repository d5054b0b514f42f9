"""Twins, adapters and stand-ins, by their op's qualified name. Each is a pure function."""

from typing import Any, Callable, Dict, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# A stand-in works through its output in pieces of at most this many elements.
CHUNK = 2**22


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
# `stand_in(*args)` returns a function that computes the result in plain tensor ops, or None if it
# cannot serve this call.
STAND_INS = Registry()
