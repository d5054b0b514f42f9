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
    """Says why a route cannot serve a call. The ladder catches it, and tries the next route.

    `reason` is a clause that can follow "conv2d cannot be rescued:". `cure` is whole sentences.
    """

    def __init__(self, reason: str, cure: str = "", is_final: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.cure = cure
        self.is_final = is_final  # No later route of this ladder is tried.
        self.is_logged = False  # It is a fault of ours, to be told of even if a later route serves.
        self.is_of_other_code = False  # The refused kernel was not the op's own.
        # What the op's code raised on the CPU, if it might well have raised that on the GPU too.
        self.own_error: Optional[Exception] = None


def in_one_line(error: Exception) -> str:
    """The error's type and the start of its text, to quote in a message of ours."""
    cause = str(error).strip().partition("\n")[0][:400]
    return f"{type(error).__name__}: {cause}"
