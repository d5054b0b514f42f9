"""What we raise when a recognised failure cannot be rescued safely."""

from typing import Any

EXTENSION_CURE = (
    "Wrap the call that launched it: fallbackguard.guard(fn, cpu=twin), where twin does the same "
    "job on the CPU."
)


class FallbackError(RuntimeError):
    """A CUDA failure was recognised, and could not be rescued safely."""

    __module__ = "fallbackguard"

    _unclaimed: Any = None
    _op = ""  # What the report calls it, where the code that counts it cannot know.
    _is_complete = False  # It names both the cause and the cure, and needs no wrapping.


def unclaimed(failure: Any, explanation: str) -> FallbackError:
    """For a failure that no op has owned up to. A guarded callable around it may still claim it."""
    error = FallbackError(f"{explanation}\n  CUDA said: {failure.text}")
    error._unclaimed = failure
    return error


def cannot_rerun(failure: Any, when: str) -> FallbackError:
    """For compiled code that may do anything if it is given CPU tensors."""
    cure = EXTENSION_CURE
    if "no PTX" in failure.text:
        cure += ' Or rebuild it with "+PTX" after the architecture in TORCH_CUDA_ARCH_LIST.'
    return unclaimed(
        failure, f"A kernel launch was refused {when}, and nothing was rescued. {cure}"
    )


def changed_its_input(op: Any, failure: Any) -> FallbackError:
    error = FallbackError(
        f"{op.name} changes its input, and may have done so before it failed. A rerun could then "
        f"give a wrong answer. Pass {op.force_option()}, so that it never starts on the GPU.\n"
        f"  CUDA said: {failure.text}"
    )
    error._is_complete = True
    return error


def unclaimed_failure(error: BaseException) -> Any:
    return error._unclaimed if isinstance(error, FallbackError) else None


def let_through(error: BaseException) -> None:
    """Mark an excluded op's error, so that no outer guard or scope acts on it."""
    vars(error).update(_fallbackguard_excluded=True)
    vars(error).pop("_unclaimed", None)


def is_settled(error: BaseException) -> bool:
    return isinstance(error, FallbackError) or "_fallbackguard_excluded" in vars(error)


def is_rewrapped(error: BaseException) -> bool:
    """Whether the program has put an error that we are done with inside one of its own."""
    inner = error.__cause__ or error.__context__
    if inner is None or str(inner).strip() not in str(error):
        return False
    return is_settled(inner) or is_rewrapped(inner)
