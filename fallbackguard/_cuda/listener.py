"""The launch watch's listener: what an extension is told when one of its launches fails."""

import contextlib
import ctypes
import os
import sys
import threading
import time
from types import FrameType
from typing import Any, Callable, Dict, NamedTuple, Optional

from .._compat.interrupts import is_interrupt
from .._model.failures import Failure
from . import hook
from .extension import Extension, Launch
from .hook import HELD, REFUSED, THROW, TRIES, Frame, Hook
from .libraries import Slot
from .lost import NOBODY, Lost, lost_launches

# Code that has made this many launches in vain may be waiting for a kernel, and is told of the
# error. If it goes on for these seconds, its call is ended or, if that cannot be done, the process.
MOST_HELD = 1000
SECONDS_TO_THROW = 1.0
MOST_SECONDS = 30.0
_BLOCK = 3  # Among a plain launch's words: the block's width and height. No block is 0 wide.
_DYNAMIC_SHARED_BYTES = 8  # cudaFuncAttributeMaxDynamicSharedMemorySize
_INVALID_VALUE = 1  # An error code that every CUDA version has.


class FailedLaunch(NamedTuple):
    """A launch that the hook has asked about."""

    launch: Launch
    code: int  # CUDA's, or `HELD` for a launch that has not been made.
    caller: Optional[FrameType]  # The Python code whose call led to it, if there is any.
    may_relaunch: bool
    is_on_own_thread: bool = False  # The extension started the thread that made it.
    denied_bytes: int = 0  # If what failed is the kernel's request for so much shared memory.


class Verdict(NamedTuple):
    """What becomes of a launch that failed."""

    failure: Optional[Failure] = None  # None if it has been made after all.
    caller: Optional[FrameType] = None  # The program's code that must raise when the call returns.
    is_safe_to_end: bool = False  # We have read the extension's source, and a throw is harmless.
    is_foreseen: bool = False  # The launch was held during a capture, and would have been refused.


class Listener:
    """Carries out the verdict on each launch that fails.

    `judge` gives that verdict, or None for a launch that is none of our business. `check_flag`
    raises the error for this thread's lost launch. `catches_exceptions(caller)` tells whether the
    C++ that a frame has called would keep an exception of ours from the interpreter.
    """

    def __init__(
        self,
        judge: Callable[[FailedLaunch], Optional[Verdict]],
        check_flag: Callable[[], None],
        catches_exceptions: Callable[[FrameType], bool],
    ) -> None:
        self.judge = judge
        self._check_flag = check_flag
        self._catches_exceptions = catches_exceptions

    def notice(self, extension: Extension, launcher: str, kernel: int, code: int) -> None:
        """Hear, later and on the main thread, of a failure on a thread of the extension's own."""
        if "ExC" in launcher:  # This launcher's first word is not the kernel.
            kernel = 0
        launch = Launch(extension, "cudaLaunchKernel", [kernel] + [0] * 7)
        verdict = self.judge(FailedLaunch(launch, code, None, False, is_on_own_thread=True))
        if verdict is not None and verdict.failure is not None:
            lost_launches.add(NOBODY, Lost(verdict.failure, launch, code, None))

    def listen(
        self,
        extension: Extension,
        launcher: str,
        hooks: Dict[Slot, Hook],
        slot: Slot,
        frame: Frame,
        interrupt: Optional[BaseException],
    ) -> int:
        """What the extension is told: an error code, 0 for success, or `THROW`."""
        launch, made = Launch(extension, launcher, frame.words[:]), hooks[slot]
        lost = lost_launches.own()
        if lost is not None:
            return self._answer_after(lost, launch, made)
        # A try that was cut short may have relaunched the kernel already.
        caller, may_relaunch = _python_caller(), frame.tries == TRIES
        verdict = None
        if frame.code == HELD:
            verdict = self.judge(FailedLaunch(launch, HELD, caller, may_relaunch))
            if verdict is None:  # It was held for a capture's or another thread's sake.
                frame.code = made.launch(*launch.words)
        code: int = frame.code
        if code not in (0, HELD):
            verdict = self.judge(FailedLaunch(launch, code, caller, may_relaunch))
        if verdict is None:
            return code
        if verdict.failure is None:
            if not verdict.is_foreseen:
                extension.clear_error()
            return 0
        if verdict.is_foreseen:
            code = REFUSED[-1]
        return self._lose(Lost(verdict.failure, launch, code, interrupt), verdict, made)

    def listen_to_request(
        self,
        extension: Extension,
        hooks: Dict[Slot, Hook],
        slot: Slot,
        frame: Frame,
        interrupt: Optional[BaseException],
    ) -> int:
        """The same for a failed `cudaFuncSetAttribute(kernel, attribute, value)`."""
        kernel, code = frame.words[0], int(frame.code)
        attribute, value = (ctypes.c_int(word).value for word in frame.words[1:3])
        if attribute != _DYNAMIC_SHARED_BYTES or value <= 0:
            return code
        launch = Launch(extension, "cudaLaunchKernel", [kernel] + [0] * 7)
        verdict: Optional[Verdict] = Verdict()  # After a lost launch, the kernel will not start.
        if lost_launches.own() is None:
            failed = FailedLaunch(launch, code, _python_caller(), False, denied_bytes=value)
            verdict = self.judge(failed)
        if verdict is None:
            return code
        if verdict.failure is None:
            extension.clear_error()
            return 0
        return self._lose(Lost(verdict.failure, launch, code, interrupt), verdict, hooks[slot])

    def _lose(self, lost: Lost, verdict: Verdict, made: Hook) -> int:
        """Note a launch that will not be made, and give the answer to it."""
        extension, code = lost.launch.extension, lost.code
        wants_throw = verdict.is_safe_to_end or _is_going_on_worse(extension, code)
        throws = wants_throw and self._can_throw(extension)
        # Code that cannot end the process is told the truth, and does what it would without us.
        hides = throws or code == HELD or extension.may_exit()
        if hides:
            extension.clear_error()
        if verdict.caller is not None:
            self._raise_on_return(verdict.caller)
        lost_launches.add(threading.get_ident(), lost)
        if throws:
            made.set_message(lost.failure.text)
            return THROW
        return 0 if hides else code

    def _can_throw(self, extension: Extension) -> bool:
        """Whether a C++ exception might end this call cleanly.

        That is never sure. In a destructor, in `noexcept` code or beside a joinable thread, it
        aborts the process. So unknown code gets one only where going on is worse.
        """
        caller = _python_caller()
        if caller is None or extension.is_in_parallel_region():
            return False
        return self._catches_exceptions(caller)

    def _answer_after(self, lost: Lost, launch: Launch, made: Hook) -> int:
        """The answer to a launch after a lost one. It would work on garbage, so it is not made."""
        lost.later_launches += 1
        if lost.later_launches <= MOST_HELD:
            return 0
        seconds = time.monotonic() - lost.since
        if seconds > SECONDS_TO_THROW and self._can_throw(launch.extension):
            launch.extension.clear_error()
            made.set_message(lost.failure.text)
            return THROW
        if lost.later_launches > 10 * MOST_HELD and seconds > MOST_SECONDS:
            text = f"{launch.extension.file} is waiting for a kernel that will never run"
            os.write(2, f"fallbackguard: {text}.\n  {lost.failure.text}\n".encode(errors="replace"))
            os._exit(70)
        if launch.extension.may_exit() and self._can_throw(launch.extension):
            return 0  # An error would make it exit before we can throw.
        if lost.code != HELD and launch.handle != lost.launch.handle:
            return lost.code
        return _fail_again(launch, made, lost.code)

    def _raise_on_return(self, caller: FrameType) -> None:
        """Make the Python code that waits for this call raise as soon as it goes on."""

        def trace(frame: FrameType, event: str, raised: Any) -> None:
            sys.settrace(None)
            caller.f_trace = None
            if event == "exception" and is_interrupt(raised[1].with_traceback(raised[2])):
                lost_launches.abandon()
            elif lost_launches.is_set:
                self._check_flag()

        if sys.gettrace() in (None, _trace_nothing):  # A debugger's own function must stay.
            caller.f_trace = trace
            with contextlib.suppress(AttributeError):  # Python 3.6 goes on to the end of the line.
                caller.f_trace_opcodes = True
            sys.settrace(_trace_nothing)


def _trace_nothing(*_: object) -> None:
    """A frame's own trace function is called only while the thread has one too."""


def _is_going_on_worse(extension: Extension, code: int) -> bool:
    """Whether going on is a greater danger than a throw, for an extension that has lost a launch.

    NVIDIA's libraries would kill the context: DCNv2 has a kernel work out the pointers for cuBLAS,
    and in a rerun every pointer is the host's. And where an error must be hidden, the extension
    would pass its own checks, and index or divide by what was never written.
    """
    if extension.has_pointers_followed or (code == HELD and extension.calls_nvidias_libraries):
        return True
    return (code == HELD or extension.may_exit()) and not extension.starts_threads


def _python_caller() -> Optional[FrameType]:
    """The frame that called into the extension. There is none on a thread of C++'s."""
    frame: Optional[FrameType] = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, hook.__name__):
        frame = frame.f_back
    return frame


def _fail_again(launch: Launch, made: Hook, code: int) -> int:
    """An error that is in the flag too, which only a launch that CUDA rejects can set."""
    words = list(launch.words)
    if code == HELD:
        if not launch.is_plain:
            return _INVALID_VALUE
        words[_BLOCK] = 0
    error: int = made.launch(*words)
    return error
