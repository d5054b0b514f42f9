"""What we raise when a recognised failure cannot be rescued safely."""

from typing import Any

EXTENSION_CURE = (
    "Wrap the call that launched it: fallbackguard.guard(fn, cpu=twin), where twin does the same "
    "job on the CPU."
)


class FallbackError(RuntimeError):
    """A CUDA failure was recognised, and could not be rescued safely."""

    __module__ = "fallbackguard"


class UnclaimedError(FallbackError):
    """A failure that no op has owned up to. A guarded callable around it may still claim it."""

    failure: Any = None


class SpoiledInput(FallbackError):
    """The failed attempt may have changed what a rerun would read."""


def unclaimed(failure: Any, explanation: str) -> UnclaimedError:
    error = UnclaimedError(f"{explanation}\n  CUDA said: {failure.text}")
    error.failure = failure
    return error


def let_through(error: BaseException) -> None:
    """Mark an excluded op's error, so that no outer guard or scope acts on it."""
    vars(error)["_fallbackguard_excluded"] = True


def is_settled(error: BaseException) -> bool:
    return isinstance(error, FallbackError) or "_fallbackguard_excluded" in vars(error)
