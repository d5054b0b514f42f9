"""A simulated CUDA runtime: which launches it refuses, and its last error."""

import threading
from typing import Any, Iterable, List, Sequence

from .._compat.cpython import LazyBool
from .._compat.locks import patch_lock
from .._core import containers
from .._core.last_error import ErrorSource
from .._core.thread import HOST, thread

MESSAGE = "CUDA error: too many resources requested for launch (simulated)"


class Refusal:
    """One `refuse` block. `count` is how many launches the block has refused."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names, self.count = frozenset(names), 0


class _SimulatedRuntime(threading.local, ErrorSource):
    """A runtime that, like CUDA's, keeps a last error for each thread."""

    pending = False

    def __init__(self) -> None:
        self.is_set = LazyBool(lambda: self.pending)

    def text(self) -> str:
        return MESSAGE

    def clear(self) -> None:
        self.pending = False


active: List[Refusal] = []
runtime = _SimulatedRuntime()


def refuses(names: Sequence[str]) -> bool:
    """Whether a launch of an op with any of these names is refused. If so, that is counted."""
    for refusal in active:
        if not refusal.names.isdisjoint(names) or ("*" in refusal.names and names):
            with patch_lock():
                refusal.count += 1
            return True
    return False


def check_launch(names: Sequence[str], checks_last_error: bool = True) -> None:
    """Do what one of torch's own ops does: launch, then check CUDA's last error."""
    if refuses(names) or (checks_last_error and runtime.pending):
        runtime.clear()
        raise RuntimeError(MESSAGE)


def zero_the_output(result: Any) -> Any:
    """Do what a refused launch does if nobody checks it: leave garbage, and set the last error."""
    tensors = containers.tensors(result)
    thread.call(lambda: [t.data.zero_() for t in tensors], mode=HOST)
    runtime.pending = True
    return result
