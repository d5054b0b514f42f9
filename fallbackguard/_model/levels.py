"""How much of torch is patched. Each scope, guard and route says which level it needs."""

import enum
from typing import Any, Callable


class Level(enum.IntEnum):
    """The levels, from the lowest. The highest that anybody needs is the one in force."""

    OFF = 0
    DORMANT = 1  # A guard is alive. Extensions' ops come to us, and torch's builtins run natively.
    QUICK = 2  # The builtins come to us too, and a healthy one takes the fast path.
    CAREFUL = 3  # No builtin takes the fast path.


# An enum is slow to look into, and a guarded model needs these at each call.
OFF, DORMANT, QUICK, CAREFUL = Level
# `call_at(level, fn)` calls `fn` with the patches at that level, or at a higher one.
CallAt = Callable[[Level, Callable[[], Any]], Any]
