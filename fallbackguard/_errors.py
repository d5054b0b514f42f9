"""The exceptions that we raise."""

from typing import Optional

# What a computation raises when it cannot go on. Any other exception, such as one from a signal's
# handler, passes through a fallback untouched.
COMPUTE_ERRORS = (
    RuntimeError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    AssertionError,
    AttributeError,
)


class FallbackError(RuntimeError):
    """A CUDA failure was recognised, and could not be rescued safely."""

    __module__ = "fallbackguard"


class CannotFallBack(FallbackError):
    """Says why a fallback declines a call. `fall_back` catches it, and tries the next fallback.

    `reason` is a clause that can follow "conv2d cannot be rescued:". `cure` is whole sentences.
    """

    def __init__(self, reason: str, cure: str = "", is_final: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.cure = cure
        self.is_final = is_final  # No later fallback is tried.
        self.is_logged = False  # Our own fault, to be logged even if a later fallback succeeds.
        self.is_of_other_code = False  # The refused kernel was not the op's own.
        # What the op's code raised on the CPU, if it might well have raised that on the GPU too.
        self.own_error: Optional[Exception] = None


def in_one_line(error: Exception) -> str:
    """Return the error's type and the start of its text, to quote in a message of ours."""
    cause = str(error).strip().partition("\n")[0][:400]
    return f"{type(error).__name__}: {cause}"
