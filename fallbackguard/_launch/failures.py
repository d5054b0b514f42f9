"""Which kind of failure an exception is.

Only the text counts. CUDA 10.1 renumbered its codes, and TorchScript and DataParallel rewrap errors
in other classes.
"""

import functools
import re
import traceback
from typing import Iterable, NamedTuple, Optional, Pattern, Union

from .._errors import FallbackError

LAUNCH = "launch_resources"
OPTIONAL_KINDS = ("oom", "no_kernel", "launch_config")
PATTERN = "pattern"
# The kinds that depend on the input's size, so that one failure says nothing about the next call.
SIZE_DEPENDENT = ("oom", "launch_config")
Kinds = Iterable[Union[str, Pattern[str]]]  # What `also=` gave.


class Kernel(NamedTuple):
    """An extension's kernel, as one launch asked for it."""

    name: str
    library: str
    threads: int  # In a block. If the block is not known, both `threads` and `registers` are 0.
    registers: int
    package: str = ""
    is_built_by_torch: bool = True  # As far as we know, so torch's variables steer its build.

    def __str__(self) -> str:
        threads = f" with {self.threads} threads" if self.threads else ""
        return f"the kernel {self.name}{threads} in {self.library}"


class Inner(NamedTuple):
    """An op inside the failed call that was not rescued, and its error's message."""

    name: str
    message: str
    is_builtin: bool = False


class Failure(NamedTuple):
    """What went wrong on the GPU."""

    kind: str
    text: str  # The line of the message that names the cause.
    kernel: Optional[Kernel] = None  # If the launch hook saw the failure.
    can_relaunch: bool = False  # The kernel could be relaunched, but the CPU came first.
    not_relaunched: str = ""  # Why the kernel was not relaunched, if a relaunch was considered.
    is_on_own_thread: bool = False  # The launch was made on a thread that the extension started.
    is_in_backward: bool = False  # The launch was made inside a backward step.
    inner: Optional[Inner] = None  # If the failure comes from an op inside, which was not rescued.
    is_oversized: bool = False  # The kernel's needs grow with the call, so a smaller one may fit.
    is_in_compiled_code: bool = False  # The kernel is one that torch.compile generated.


FORCED = Failure("forced", "")


class Note:
    """What we know of an exception. A note is the only thing that we ever attach to one."""

    def __init__(self, name: str, failure: Failure, is_open: bool) -> None:
        self.name = name  # What the report calls the op.
        self.failure = failure
        self.is_open = is_open  # A guard further out may rescue the call.


def attach(error: BaseException, note: Note) -> None:
    vars(error)["_fallbackguard"] = note


def note_of(error: BaseException) -> Optional[Note]:
    return vars(error).get("_fallbackguard")


def is_interrupt(error: BaseException) -> bool:
    """Whether the exception is Ctrl-C's, an exit or a timeout, and so says nothing of the call."""
    return not isinstance(error, Exception) or isinstance(error, TimeoutError)


def is_handled(error: BaseException) -> bool:
    """Whether the exception is ours, or is one that we have let through."""
    return isinstance(error, FallbackError) or note_of(error) is not None


def is_rewrapped(error: BaseException) -> bool:
    """Whether the program has put an error that we have handled inside one of its own."""
    inner = error.__cause__ or error.__context__
    if inner is None or str(inner).strip() not in str(error):
        return False
    return is_handled(inner) or is_rewrapped(inner)


def _any_of(*phrases: str) -> Pattern[str]:
    return re.compile("|".join(phrases).replace(" ", "[ _]"), re.IGNORECASE)


_TRITON_LIMIT = "out of resource: .{0,80}Required"
_OVERSIZED = _any_of(_TRITON_LIMIT)
# In order: a dead context outranks all else, and Inductor calls a launch limit OutOfMemoryError.
_KINDS = (
    (
        "fatal",
        _any_of(
            "illegal (memory access|address|instruction)",
            "device-side assert triggered",
            "launch (timed out|timeout)",
            "unspecified launch failure",
            "misaligned address",
            "hardware stack error",
            "invalid program counter",
            "not supported on global/shared address space",
            "uncorrectable (ECC|NVLink)",
            "invalid access of peer GPU memory",
            "tensor memory (leak|not completely freed)",
            "MPS client (has been )?terminated",
            "has occurr?ed in (an )?external entity",  # CUDA itself spells it with one r.
            "CUDA ERROR (ASSERT|LAUNCH FAILED|INVALID PC|INVALID ADDRESS SPACE|ECC UNCORRECTABLE"
            "|CONTAINED|EXTERNAL DEVICE)",
            r"(cuda execution failed with error |cuda runtime error \()"
            r"(226|700|702|710|71[4-9]|721|810|911)\b",
        ),
    ),
    (
        LAUNCH,
        _any_of(
            "too many resources requested for launch",
            "launch ?out ?of ?resources",
            _TRITON_LIMIT,
            r"cuda execution failed with error (7|701)\b",
        ),
    ),
    (
        "oom",
        _any_of(
            "(CUDA|HIP) out of memory",
            r"(^|\n|: )Allocation on device\b",  # With the cudaMallocAsync allocator.
            r"CUDA (runtime |driver )?error( \(2\) )?:? out of memory",
            "cudaErrorMemoryAllocation",
            r"cuda execution failed with error 2\b",
            "NVML SUCCESS == r INTERNAL ASSERT FAILED.{0,200}CUDACachingAllocator",
        ),
    ),
    (
        "no_kernel",
        _any_of(
            "no kernel image is available",
            "invalid device function",
            "device kernel image is invalid",
            r"cuda execution failed with error (98|209)\b",
        ),
    ),
    (
        "launch_config",
        _any_of(
            "invalid configuration argument",
            r"cuda execution failed with error 9\b",
            # From CUDA 13 an oversized grid is reported so.
            r"(CUDA (driver )?error|Triton Error \[CUDA\]): invalid argument",
            r"Triton Error \[HIP\]:\s+Code: 1, Mes+age: invalid argument",
            "cuLaunchKernel results in CUDA ERROR INVALID VALUE",
            "too many blocks in cooperative launch",
            "Too much shared memory required",
            "Failed to set (maximum|the allowed dynamic) shared memory size",
        ),
    ),
)


def _search(kind: str, pattern: Pattern[str], text: str) -> Optional[Failure]:
    found = pattern.search(text)
    if found is None:
        return None
    start = text.rfind("\n", 0, found.start()) + 1
    return Failure(kind, text[start:].partition("\n")[0].strip()[:300])


@functools.lru_cache(maxsize=16)  # A relaunched kernel gives the same text at every launch.
def classify(text: str) -> Failure:
    """Return the failure that `text` tells of, whether or not we rescue its kind."""
    for kind, pattern in _KINDS:
        failure = _search(kind, pattern, text)
        if failure:
            return failure._replace(is_oversized=kind == LAUNCH and bool(_OVERSIZED.search(text)))
    return Failure("other", text.partition("\n")[0][:300])


def rescuable_text(text: str, also: Kinds) -> Optional[Failure]:
    """Return the failure that `text` tells of, if it is one that we were asked to rescue."""
    failure = classify(text)
    if failure.kind == "fatal":
        return None
    if failure.kind == LAUNCH or failure.kind in also:
        return failure
    for pattern in also:
        if isinstance(pattern, str):
            continue
        found = pattern.search(text)
        if found:
            # A group with this name is how a user's pattern says that the failure depends on size.
            by_size = found.groupdict().get("launch_config") is not None
            return _search("launch_config" if by_size else PATTERN, pattern, text)
    return None


def rescuable(error: BaseException, also: Kinds) -> Optional[Failure]:
    """Return the failure behind an exception, if it is one that we were asked to rescue."""
    note = note_of(error)
    if note is not None:
        return note.failure if note.is_open else None
    if isinstance(error, FallbackError) or is_interrupt(error):
        return None
    try:
        text = str(error)
    except Exception:  # A broken __str__ must not replace the user's exception.
        return None
    return rescuable_text(text, also)


# Messages that say that some launch failed, and not why. Old torch clears CUDA's last error before
# printing it, and on old torch cuBLAS reads the same last error.
_VAGUE = re.compile(
    r"pool(ing)?[23]d\w* failed with error code 0\b"
    r"|cudaGetLastError\(\) == cudaSuccess (INTERNAL ASSERT FAILED|to be true)"
    r"|CUBLAS_STATUS_EXECUTION_FAILED|the GPU program failed to execute"
)


def vague(error: BaseException) -> Optional[Failure]:
    """Return the refusal that one of old torch's vague errors may stand for."""
    return _search(LAUNCH, _VAGUE, str(error)) if type(error) is RuntimeError else None


_FROM_THE_DRIVER = re.compile("CUDA_ERROR_|cuLaunchKernel")


def is_from_the_driver(failure: Failure) -> bool:
    """Whether Python code made the launch through CUDA's driver, as CuPy, Numba and PyCUDA do."""
    return bool(_FROM_THE_DRIVER.search(failure.text))


_ABOUT_DEVICES = re.compile("cuda|cpu|gpu|same device|not implemented", re.IGNORECASE)


def is_about_devices(error: Exception) -> bool:
    """Whether an exception from the CPU may mean only that the code has no CPU path.

    The line that raised counts too, since `assert x.is_cuda` has no message.
    """
    last = traceback.extract_tb(error.__traceback__)[-1]
    line = last.line if isinstance(error, AssertionError) else ""
    return isinstance(error, NotImplementedError) or bool(_ABOUT_DEVICES.search(f"{error} {line}"))
