"""MXNet. The launch hook narrows its kernels, on the threads of its engine.

The engine runs behind the program. So we wait for it before the hook goes, and before a fork: MXNet
then waits for its threads while holding the GIL, which one that is in the hook needs.
"""

import atexit
import contextlib
import functools
import importlib
import os
from typing import Any, List

from .._core.launches import launch_hooks
from .._core.ops import Function
from .._core.state import state
from .._intercept.attribute import Attribute, Patch


def patches(mxnet: Any) -> List[Patch]:
    waitall = mxnet.nd.waitall

    def wait() -> None:
        if launch_hooks.has_hooked("mxnet"):
            waitall()

    def wait_at_exit() -> None:
        with contextlib.suppress(Exception):  # MXNet would raise for work that nobody has read.
            wait()

    def after_waiting(native: Function) -> Function:
        @functools.wraps(native)
        def fork(*args: Any) -> Any:
            wait()
            return native(*args)

        return fork

    state.waits.append(wait)
    atexit.register(wait_at_exit)
    if os.name != "posix":
        return []
    forks = [(os, "fork"), (importlib.import_module("_posixsubprocess"), "fork_exec")]
    return [Attribute(module, name, after_waiting) for module, name in forks]
