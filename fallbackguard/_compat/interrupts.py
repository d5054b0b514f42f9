"""What can come between any two lines: a signal's exception, such as Ctrl-C's, and a fork."""

import inspect
import os
import signal
import threading
import traceback
from types import FrameType
from typing import Any, Callable, Dict, Optional, Type, TypeVar

T = TypeVar("T")


def bracket(enter: Callable[[], Any], body: Callable[[], T], leave: Callable[[], Any]) -> T:
    """Call `enter`, `body` and `leave`, and give the body's result.

    Unlike in a `with` block, `leave` runs to its end wherever a signal's exception lands.
    `leave` must be safe to run twice, and after an `enter` that did not finish.
    """
    try:
        try:
            enter()
            return body()
        finally:
            leave()
    except BaseException:
        leave()
        raise


def is_interrupt(error: BaseException) -> bool:
    """Whether the exception is Ctrl-C's, an exit, or one that a signal's handler has raised.

    Such an exception says nothing about the code that it came out of.
    """
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    frames = frames[1:]  # The first has caught the exception.
    if not frames:
        return False
    handlers = [signal.getsignal(number) for number in range(1, signal.NSIG)]
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    return any(frame.f_code in codes or _was_given_a_signal(frame) for frame in frames)


def _was_given_a_signal(frame: FrameType) -> bool:
    """Whether the call's arguments were a signal's number and a frame.

    A handler may be no plain function, and a timeout removes its handler as it unwinds.
    """
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest is not None and type(values.get(rest)) is tuple:
        given += values[rest]
    pairs = zip(given, given[1:])
    return any(type(later) is FrameType and issubclass(type(one), int) for one, later in pairs)


def pass_on_interrupt(error: BaseException) -> None:
    """Raise the exception again if it is an interrupt. Call this before taking it for a failure."""
    try:
        if is_interrupt(error):
            raise error
    finally:
        del error  # Its traceback has this frame, and a cycle would keep every frame's tensors.


class ignoring:
    """`contextlib.suppress`, but not for an interrupt. `TimeoutError` is an `OSError`.

    It is no generator. One that an interrupt has left unfinished runs again when it is collected,
    and would swallow a signal's exception then.
    """

    def __init__(self, *kinds: Type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: Optional[BaseException], trace: object) -> bool:
        return isinstance(error, self._kinds) and not is_interrupt(error)


class ProcessLock:
    """A re-entrant lock, used as `with lock():`.

    A forked child gets a new one, since the old one's owner may be gone. Python 3.6 has no
    `os.register_at_fork`, so there the locks are kept by process id.
    """

    def __init__(self) -> None:
        self._locks: Dict[int, Any] = {}
        self._hears_of_forks = hasattr(os, "register_at_fork")
        if self._hears_of_forks:
            os.register_at_fork(after_in_child=self._locks.clear)

    def __call__(self) -> Any:
        pid = 0 if self._hears_of_forks else os.getpid()
        return self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())


patch_lock = ProcessLock()  # Held for every change to the patches, the hooks or the open scopes.
