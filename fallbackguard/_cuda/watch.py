"""The launch watch: every extension's refused launches, seen at their source.

It does not matter what the extension would do next, be that to print, to exit or nothing.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from types import FrameType
from typing import Callable, List, NamedTuple, Optional, Tuple

from .._model import cures
from .._model.failures import Failure
from .._state.log import warn
from . import hook
from .binary import Binary, Unreadable
from .extension import Extension, Launch, may_be_an_extension
from .hook import HELD, THROW, TRIES, Frame, Hook
from .libraries import Library, Slot
from .lost import NOBODY, Lost, lost_launches

# Code that we cannot stop, and that has made this many launches in vain, is waiting for a kernel.
# It is told of the error. If it is still going after these seconds, it never will stop.
MOST_HELD = 1000
MOST_SECONDS = 30.0
_BLOCK = 3  # Among a plain launch's words: the block's width and height. No block is 0 wide.
_INVALID_VALUE = 1  # An error code that every CUDA version has.

watched: List[Extension] = []  # The extensions that have our hook, from the first.


class FailedLaunch(NamedTuple):
    """A launch that the hook has asked about."""

    launch: Launch
    code: int  # CUDA's, or `HELD` for a launch that has not been made.
    caller: Optional[FrameType]  # The Python code whose call led to it, if there is any.
    may_relaunch: bool
    is_on_own_thread: bool = False  # The extension started the thread that made it.


class Verdict(NamedTuple):
    """What becomes of a launch that failed."""

    failure: Optional[Failure] = None  # None if it has been made after all.
    can_unwind: bool = False  # Whether a C++ exception would be caught before it reached Python.
    caller: Optional[FrameType] = None  # The program's code that must raise when the call returns.


class Watch:
    """Puts the hook into each extension, and carries out the verdict on each launch that fails.

    `judge` gives that verdict, or None for a launch that is none of our business. `check_flag`
    raises the error for this thread's lost launch.
    """

    def __init__(
        self, judge: Callable[[FailedLaunch], Optional[Verdict]], check_flag: Callable[[], None]
    ) -> None:
        self.judge = judge
        self._check_flag = check_flag
        self._hooks: List[Tuple[Slot, Hook]] = []
        self._newest: Optional[Library] = None  # The last library that a search has looked at.
        self._is_on = False
        self._is_unavailable = False

    def libraries_were_loaded(self) -> bool:
        """Whether there is anything for `search` to look at."""
        if self._is_unavailable:
            return False
        return self._newest is None or not self._newest.is_newest()

    def search(self) -> None:
        """Watch the extensions that were loaded since the last search."""
        self._newest = self._newest or Library.if_loaded("")
        if self._newest is None:
            self._is_unavailable = True
            message = "Extensions' launches cannot be watched on this system."
            warn("limited", f"{message} {cures.WRAP_UNWATCHED_CODE}")
            return
        for path in self._newest.loaded_after():
            library = Library.if_loaded(path)
            if library is not None:
                self._examine(library)
                before, self._newest = self._newest, library
                before.release()

    def switch(self, on: bool) -> None:
        self._is_on = on
        for slot, each in self._hooks:
            slot.point_at(each.address if on else None)

    def _examine(self, library: Library) -> None:
        """Watch the library if it is an extension that launches, or say why that cannot be done."""
        names = library.names()
        path = os.path.abspath(library.path)
        launches = b"cudaLaunch" in names
        may_hold_runtime = b"\0shm_open\0" in names and b"\0dlopen\0" in names
        if not (launches or may_hold_runtime) or not may_be_an_extension(path):
            return
        try:
            if launches and all(path != each.path for each in watched):
                self._add(Extension(Library(library.path)))
            elif may_hold_runtime:
                with contextlib.suppress(Unreadable):
                    if Binary(path).kernel_section():
                        raise OSError("it has a CUDA runtime of its own inside")
        except OSError as error:
            message = f"The launches of {path} cannot be watched: {error}."
            warn("limited", f"{message} {cures.WRAP_UNWATCHED_CODE}", library=path)

    def _add(self, extension: Extension) -> None:
        for launcher, address in extension.launchers:
            listener = functools.partial(self._listen, extension, launcher, len(self._hooks))
            notice = functools.partial(self._notice, extension, launcher)
            slot = Slot(address)
            made = Hook(extension.address(launcher), listener, notice)
            slot.point_at(made.address)  # Now, so that a locked page is found out here.
            self._hooks.append((slot, made))
        if extension.launchers:
            watched.append(extension)
        self.switch(self._is_on)

    def _notice(self, extension: Extension, launcher: str, kernel: int, code: int) -> None:
        """Hear, later and on the main thread, of a failure on a thread of the extension's own."""
        if "ExC" in launcher:  # This launcher's first word is not the kernel.
            kernel = 0
        launch = Launch(extension, "cudaLaunchKernel", [kernel] + [0] * 7)
        verdict = self.judge(FailedLaunch(launch, code, None, False, is_on_own_thread=True))
        if verdict is not None and verdict.failure is not None:
            lost_launches.add(NOBODY, Lost(verdict.failure, launch, code, None))

    def _listen(self, extension: Extension, launcher: str, place: int, frame: Frame) -> None:
        """Answer a hook. Nothing may be raised: ctypes would swallow it, and the call go on."""
        launch = Launch(extension, launcher, frame.words[:])
        interrupt: Optional[BaseException] = None
        if frame.tries < TRIES:  # Ctrl-C has ended an earlier call of this function.
            interrupt = KeyboardInterrupt()
        for _ in range(2):
            try:
                answer = self._answer(launch, self._hooks[place][1], frame, interrupt)
                frame.code, frame.tries = answer, 0
                return
            except BaseException as error:
                interrupt = error

    def _answer(
        self, launch: Launch, made: Hook, frame: Frame, interrupt: Optional[BaseException]
    ) -> int:
        """What the extension is told: an error code, 0 for success, or `THROW`."""
        lost = lost_launches.own()
        if lost is not None:
            return _answer_after(lost, launch, made)
        caller, may_relaunch = _python_caller(), interrupt is None
        verdict = self.judge(FailedLaunch(launch, frame.code, caller, may_relaunch))
        if verdict is None and frame.code == HELD:  # It was held for another thread's sake.
            frame.code = made.launch(*launch.words)
            if frame.code:
                verdict = self.judge(FailedLaunch(launch, frame.code, caller, may_relaunch))
        code: int = frame.code
        if verdict is None:
            return code
        if verdict.failure is None:
            launch.extension.clear_error()
            return 0
        # Code that cannot end the process is told the truth, in case that it raises by itself.
        hides = verdict.can_unwind or launch.extension.may_exit or code == HELD
        if hides:
            launch.extension.clear_error()
        lost_launches.add(threading.get_ident(), Lost(verdict.failure, launch, code, interrupt))
        if verdict.can_unwind:
            made.set_message(verdict.failure.text)
            return THROW
        if verdict.caller is not None:
            self._raise_on_return(verdict.caller)
        return 0 if hides else code

    def _raise_on_return(self, caller: FrameType) -> None:
        """Make the Python code that waits for this call raise as soon as it goes on."""

        def trace(*_: object) -> None:
            sys.settrace(None)
            caller.f_trace = None
            if lost_launches.is_set:
                self._check_flag()

        if sys.gettrace() is None:  # A debugger's own function must stay.
            caller.f_trace = trace
            with contextlib.suppress(AttributeError):  # Python 3.6 goes on to the end of the line.
                caller.f_trace_opcodes = True
            sys.settrace(lambda *_: None)


def _python_caller() -> Optional[FrameType]:
    """The frame that called into the extension. There is none on a thread of C++'s."""
    frame: Optional[FrameType] = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, hook.__name__):
        frame = frame.f_back
    return frame


def _answer_after(lost: Lost, launch: Launch, made: Hook) -> int:
    """The answer to a launch after a lost one. It would work on garbage, so it is not made."""
    lost.later_launches += 1
    if lost.later_launches <= MOST_HELD:
        return 0
    if lost.later_launches > 10 * MOST_HELD and time.monotonic() - lost.since > MOST_SECONDS:
        text = f"{launch.extension.file} is waiting for a kernel that will never run"
        os.write(2, f"fallbackguard: {text}.\n  {lost.failure.text}\n".encode(errors="replace"))
        os._exit(70)
    # The extension may go by the error flag, which only a launch that CUDA rejects can set.
    words = list(launch.words)
    if lost.code == HELD:
        if not launch.is_plain:
            return _INVALID_VALUE
        words[_BLOCK] = 0
    elif launch.handle != lost.launch.handle:
        return lost.code
    code: int = made.launch(*words)
    return code
