"""What CuPy, Numba and Triton share: a refused kernel is compiled again, so that it fits."""

from typing import Any, Callable, Dict, Hashable, Optional, Sequence, Tuple, TypeVar, Union

from .._core import blame, explain, kernels
from .._core.kernels import RefusedKernel
from .._core.state import state
from .._core.thread import PROBE, thread
from .._errors import FallbackError, in_one_line
from .._launch import driver, failures
from .._launch.failures import LAUNCH, Failure, Kernel, Note
from .._launch.ptx import CannotRelaunch
from .._launch.relaunch import Relaunched

T = TypeVar("T")


def require_names(owner: object, *names: str) -> None:
    """Raise AttributeError unless this version of a framework has each of these private names."""
    for name in names:
        getattr(owner, name)


def threads_in(block: Sequence[int]) -> int:
    x, y, z = (*block, 1, 1)[:3]
    return max(1, int(x)) * max(1, int(y)) * max(1, int(z))


def require_no_rerun(framework: str, name: str) -> None:
    """Stop a launch that a CPU rerun is about to make, since it would get host pointers."""
    rerun = thread.rerun
    if rerun is not None and rerun.blocks_launches:
        rerun.blocked_kernel = rerun.blocked_kernel or Kernel(name, framework, 0, 0)
        raise RuntimeError(f"{name} is not launched, since its tensors are on the CPU")


def refusal_in(error: Exception) -> Optional[Failure]:
    """Return the refusal that a launch has raised, if it is for us to answer."""
    failure = failures.rescuable(error, ())
    if failure is None or failure.kind != LAUNCH or thread.mode is PROBE:
        return None
    return failure if state.is_guarding() and not blame.has_users_substitute(thread.op) else None


def remembered(cache: Dict[Hashable, Union[T, str]], key: Hashable, make: Callable[[], T]) -> T:
    """Return what `make` gives for this key, or raise `CannotRelaunch`. It is called once."""
    if key not in cache:
        try:
            cache[key] = make()
        except CannotRelaunch as reason:
            cache[key] = str(reason)
        except Exception as error:  # Each compiler has exceptions of its own.
            if failures.is_interrupt(error):
                raise
            cache[key] = f"it does not compile again ({in_one_line(error)})"
    found = cache[key]
    if isinstance(found, str):
        raise CannotRelaunch(found)
    return found


def relaunch(
    error: Exception, failure: Failure, kernel: Kernel, launch: Callable[[], Relaunched]
) -> None:
    """Call `launch` in place of the launch that has raised `error`, or raise for that."""
    refused = RefusedKernel(
        kernel.name, kernel.package, kernel.library, driver.device_or_first(), lambda: kernel
    )
    options = state.options()
    if blame.is_excluded([*refused.names(), kernel.package], options):
        failures.attach(error, Note(kernel.name, failure, is_open=False))
        raise blame.counted(error)

    def launch_or_decline() -> Relaunched:
        try:
            return launch()
        except Exception as again:
            if failures.rescuable(again, ()) is None:
                raise
            raise CannotRelaunch("it is refused with fewer registers too") from None

    try:
        kernels.relaunch(refused, failure, options, launch_or_decline)
    except CannotRelaunch as reason:
        declined = explain.not_relaunched(failure._replace(not_relaunched=str(reason)))
        failure = failure._replace(text=f"{failure.text.rstrip('.')}, for {kernel}", kernel=kernel)
        ours = explain.error_for(kernel.name, failure, [declined])
        raise blame.counted(_as_both(ours, error)) from error


def _as_both(ours: FallbackError, theirs: Exception) -> Exception:
    """Give our error the framework's class and fields too, for a program that catches that."""

    def reduce(self: Exception) -> Tuple[Any, ...]:
        return FallbackError, self.args

    members = {
        "__str__": FallbackError.__str__,
        "__reduce__": reduce,
        "__module__": "fallbackguard",
    }
    kind: Any = type("FallbackError", (FallbackError, type(theirs)), members)
    both: Exception = kind.__new__(kind, *ours.args)
    vars(both).update(vars(theirs), **vars(ours))
    return both
