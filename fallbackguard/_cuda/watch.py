"""The launch watch: every extension's refused launches, seen at their source.

It does not matter what the extension would do next, be that to print, to exit or nothing.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Tuple

from .._compat.cpython import Truth
from .._model.errors import cannot_rerun
from .._model.failures import Failure
from .._state.log import warn
from .._state.process import state, thread
from .binary import Binary, Unreadable
from .extension import Extension, Launch, may_be_an_extension
from .flag import flag
from .hook import HELD, THROW, Frame, Hook, hold, trust_threads
from .libraries import Library, Slot

# Code that we cannot stop, and that has made this many launches in vain, is waiting for a kernel.
# It is told of the error. If it is still going after these seconds, it never will stop.
MOST_HELD = 1000
MOST_SECONDS = 30.0
_NOBODY = 0  # In place of a thread that is not Python's.
_ADVICE = "Guard its calls with fallbackguard.guard(fn, cpu=twin, force=True) if one is refused."


class Verdict(NamedTuple):
    """What becomes of a launch that failed."""

    failure: Optional[Failure] = None  # None if it has been made after all.
    can_unwind: bool = False  # Whether a C++ exception would be caught before it reached Python.
    caller: Any = None  # The frame of the user's that made the call, if it is one.


class _Lost:
    """A refused launch whose call has yet to raise."""

    def __init__(self, failure: Failure, launch: Launch, code: int, interrupt: Any) -> None:
        self.failure, self.handle, self.code = failure, launch.handle, code
        self.interrupt: Optional[BaseException] = interrupt
        self.is_in_a_guard = thread.guard is not None
        self.held, self.since = 0, time.monotonic()


class Watch:
    """It is one of the error flags too, while a launch is lost."""

    def __init__(self) -> None:
        self.extensions: List[Extension] = []
        # It returns None for a failure that is none of our business.
        self.judge: Callable[[Launch, int, bool], Optional[Verdict]] = lambda *_: None
        self._hooks: List[Tuple[Slot, Hook]] = []
        self._newest: Optional[Library] = None
        self._is_on = self._is_unavailable = False
        self._lost: Dict[int, _Lost] = {}  # By thread.
        self.is_set = Truth(lambda: self._owner() in self._lost)
        atexit.register(self._at_exit)

    def has_news(self) -> bool:
        return not (self._is_unavailable or self._newest is not None and self._newest.is_newest())

    def search(self) -> None:
        """Watch the extensions that were loaded since the last search."""
        self._newest = self._newest or Library.if_loaded("")
        if self._newest is None:
            self._is_unavailable = True
            warn("limited", f"Extensions' launches cannot be watched on this system. {_ADVICE}")
            return
        for path in self._newest.loaded_after():
            library = Library.if_loaded(path)
            if library is not None:
                self._examine(library)
                before, self._newest = self._newest, library
                before.release()

    def _examine(self, library: Library) -> None:
        names, path = library.names(), os.path.abspath(library.path)
        launches = b"cudaLaunch" in names
        may_hold_runtime = b"\0shm_open\0" in names and b"\0dlopen\0" in names
        if not (launches or may_hold_runtime) or not may_be_an_extension(path):
            return
        try:
            if launches and all(path != each.path for each in self.extensions):
                self._add(Extension(Library(library.path)))
            elif may_hold_runtime:
                with contextlib.suppress(Unreadable):
                    if Binary(path).kernel_section():
                        raise OSError("it has a CUDA runtime of its own inside")
        except OSError as error:
            message = f"The launches of {path} cannot be watched: {error}. {_ADVICE}"
            warn("limited", message, library=path)

    def _add(self, extension: Extension) -> None:
        for launcher, address in extension.launchers:
            listener = functools.partial(self._listen, extension, launcher, len(self._hooks))
            notice = functools.partial(self._notice, extension, launcher)
            slot, hook = Slot(address), Hook(extension.address(launcher), listener, notice)
            slot.point_at(hook.address)  # Now, so that a locked page is found out here.
            self._hooks.append((slot, hook))
        if extension.launchers:
            self.extensions.append(extension)
        self.switch(self._is_on)

    def switch(self, on: bool) -> None:
        self._is_on = on
        for slot, hook in self._hooks:
            slot.point_at(hook.address if on else None)

    def trust_threads(self, on: bool) -> None:
        """For a backward pass, whose caller lets go of the GIL while autograd's threads work."""
        trust_threads(on)

    def _notice(self, extension: Extension, launcher: str, kernel: int, code: int) -> None:
        if "ExC" in launcher:  # Its first word is not the kernel.
            kernel = 0
        launch = Launch(extension, "cudaLaunchKernel", [kernel] + [0] * 7)
        verdict = self.judge(launch, code, False)
        if verdict and verdict.failure:
            self._lost[_NOBODY] = _Lost(verdict.failure, launch, code, None)
            self._update()

    def _raise_on_return(self, frame: Any) -> None:
        """Make the Python code that waits for this call raise as soon as it goes on."""

        def trace(*_: Any) -> None:
            sys.settrace(None)
            frame.f_trace = None
            failure = flag.take(state.options().also) if self.is_set else None
            if failure:
                error = cannot_rerun(failure, "in compiled code")
                if thread.guard is None or thread.guard.op is None:  # Else that may yet be rerun.
                    state.ledger.fail(
                        failure.kernel.name if failure.kernel else "an extension",
                        state.users_line(),
                        error,
                    )
                raise error

        if frame is not None and sys.gettrace() is None:  # A debugger's own must stay.
            frame.f_trace = trace
            with contextlib.suppress(AttributeError):  # Python 3.6 goes on to the end of the line.
                frame.f_trace_opcodes = True
            sys.settrace(lambda *_: None)

    def _at_exit(self) -> None:
        self.switch(False)
        for lost in list(self._lost.values()):
            name = lost.failure.kernel.name if lost.failure.kernel else "an extension"
            state.ledger.fail(
                name,
                "the end of the program",
                cannot_rerun(lost.failure, "before the program ended"),
            )

    def _listen(self, extension: Extension, launcher: str, place: int, frame: Frame) -> None:
        """Nothing may be raised here: ctypes would swallow it, and the extension would go on."""
        hook, launch = self._hooks[place][1], Launch(extension, launcher, frame.words[:])
        interrupt: Optional[BaseException] = KeyboardInterrupt() if frame.tries < 2 else None
        for _ in range(2):
            try:
                frame.code, frame.tries = self._answer(launch, hook, frame, interrupt), 0
                return
            except BaseException as error:
                interrupt = error

    def _answer(self, launch: Launch, hook: Hook, frame: Frame, interrupt: Any) -> int:
        lost = self._lost.get(self._owner())
        if lost is not None:
            return self._hold(lost, launch, hook)
        if frame.code == HELD:  # For another thread's sake.
            frame.code = hook.launch(*launch.words)
        verdict = self.judge(launch, frame.code, interrupt is None) if frame.code else None
        if verdict is None:
            return frame.code
        # Code that cannot end the process is told the truth, in case that it raises by itself.
        hides = verdict.failure is None or verdict.can_unwind or launch.extension.may_exit
        if hides:
            launch.extension.clear_error()
        if verdict.failure is None:
            return 0
        self._lost[threading.get_ident()] = _Lost(verdict.failure, launch, frame.code, interrupt)
        self._update()
        if verdict.can_unwind:
            hook.set_message(verdict.failure.text)
            return THROW
        self._raise_on_return(verdict.caller)
        return 0 if hides else frame.code

    def _hold(self, lost: _Lost, launch: Launch, hook: Hook) -> int:
        """The kernels after a lost one would work on garbage, so they are not launched."""
        lost.held += 1
        if lost.held <= MOST_HELD:
            return 0
        if lost.held > 10 * MOST_HELD and time.monotonic() - lost.since > MOST_SECONDS:
            text = f"{launch.extension.file} is waiting for a kernel that will never run"
            os.write(2, f"fallbackguard: {text}.\n  {lost.failure.text}\n".encode(errors="replace"))
            os._exit(70)
        # The kernel that was refused will be again, and that sets the error flag.
        return hook.launch(*launch.words) if launch.handle == lost.handle else lost.code

    def _owner(self) -> int:
        """Whose lost launch this thread must answer for: its own, or one that would be missed."""
        me = threading.get_ident()
        if me in self._lost or not self._lost:
            return me
        running = sys._current_frames()
        for other, lost in list(self._lost.items()):
            if other not in running or not (state.scoped or lost.is_in_a_guard):
                return other
        return me

    def _update(self) -> None:
        hold(bool(self._lost))
        flag.include(self, lambda: bool(self._lost))

    def take(self, also: Iterable[Any]) -> Optional[Failure]:
        owner = self._owner()
        lost = self._lost.pop(owner, None)
        self._update()
        if lost is not None and lost.interrupt is not None:
            raise lost.interrupt
        if lost is not None and owner not in (threading.get_ident(), _NOBODY):
            raise cannot_rerun(lost.failure, "in another thread")
        return lost.failure if lost else None


watch = Watch()
