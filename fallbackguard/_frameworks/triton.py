"""Triton. A kernel that is out of shared memory is compiled with fewer stages of its pipeline.

Triton fits a kernel's registers to its block by itself.
"""

import functools
import sys
import traceback
from typing import Any, Callable, Dict, Hashable, List

from .._core.ops import Function
from .._core.thread import thread
from .._intercept.attribute import Attribute, Patch
from .._launch import failures
from .._launch.failures import Kernel
from .._launch.ptx import CannotRelaunch
from .._launch.relaunch import Relaunched
from . import jit

_DEFAULT_STAGES = 3
_stages: Dict[Hashable, int] = {}  # What has fitted, by a kernel and the error that it gave.


def _is_autotuning() -> bool:
    """Whether an autotuner is timing this launch. It must see the failure, and choose as ever."""
    return any(
        frame.f_code.co_name == "_bench" for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _launch_in_fewer_stages(launch: Callable[[int], None], key: Hashable, given: int) -> Relaunched:
    for stages in range(_stages.get(key, given - 1), 0, -1):
        try:
            launch(stages)
        except Exception as error:
            if failures.rescuable(error, ()) is None:
                raise
        else:
            _stages[key] = stages
            return Relaunched(options=(f"num_stages={stages}",))
    raise CannotRelaunch("it needs too much shared memory even with one stage")


def _guard_runs(native: Function) -> Function:
    @functools.wraps(native)
    def run(self: Any, *args: Any, **options: Any) -> Any:
        kernel = self  # No other name is sure to differ from those of the kernel's arguments.
        if thread.rerun is not None:
            jit.require_no_rerun("Triton", kernel.__name__)
        try:
            return native(kernel, *args, **options)
        except Exception as error:
            failure = jit.refusal_in(error)
            if failure is None or _is_autotuning():
                raise
            lacking, results = getattr(error, "name", "registers"), []
            given = options.get("num_stages") or _DEFAULT_STAGES
            key = (kernel.__name__, id(kernel), given, failure.text)

            def launch(stages: int) -> None:
                results.append(native(kernel, *args, **dict(options, num_stages=stages)))

            def again() -> Relaunched:
                if lacking != "shared memory":
                    raise CannotRelaunch(f"it lacks {lacking}, which fewer stages do not save")
                if "num_stages" in kernel.arg_names:
                    raise CannotRelaunch("num_stages is an argument of its own")
                return _launch_in_fewer_stages(launch, key, given)

            described = Kernel(kernel.__name__, "Triton", 0, 0, "triton", False)
            jit.relaunch(error, failure, described, again)
            return results[0]

    return run


def patches(triton: Any) -> List[Patch]:
    jit.require_names(triton.JITFunction, "run")
    return [Attribute(triton.JITFunction, "run", _guard_runs)]
