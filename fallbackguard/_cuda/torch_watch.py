"""The watch on torch's own launches.

It does less than the watch on extensions, since torch raises its own errors and never exits. A
refused launch is narrowed, or else torch hears of it just as it would without us.
"""

import functools
import os
import threading
from typing import Callable, Dict, Optional

import torch

from .._compat.interrupts import ignoring
from .captures import captures
from .extension import Extension, Launch, is_plain_launcher
from .hook import HELD, REFUSED, TRIES, Frame, Hook
from .libraries import Library, Slot
from .listener import FailedLaunch, Verdict
from .lost import Lost, lost_launches

# torch 1.4 has one library for everything, and some later builds have two for CUDA.
_LIBRARIES = ("libtorch_cuda.so", "libtorch_cuda_cu.so", "libtorch.so")


class TorchWatch:
    """Puts the hook into torch's libraries. `judge` gives None to leave a launch alone.

    `repeat` is asked first, and tells whether it has narrowed the launch as it did the last.
    """

    def __init__(
        self, judge: Callable[[FailedLaunch], Optional[Verdict]], repeat: Callable[[Launch], bool]
    ) -> None:
        self._judge = judge
        self._repeat = repeat
        self._hooks: Optional[Dict[Slot, Hook]] = None

    @property
    def has_hooks(self) -> bool:
        """A build for the CPU gets none, and nor does one with a static CUDA runtime."""
        return bool(self._hooks)

    def switch(self, on: bool) -> None:
        if self._hooks is None and on:
            hooks: Dict[Slot, Hook] = {}
            for name in _LIBRARIES:
                with ignoring(OSError):  # torch has no such library, or this machine has no hook.
                    hooks.update(self._hooks_for(name))
            self._hooks = hooks
        for slot, made in (self._hooks or {}).items():
            slot.point_at(made.address if on else None)

    def _hooks_for(self, name: str) -> Dict[Slot, Hook]:
        library = Library(os.path.join(os.path.dirname(torch.__file__), "lib", name))
        hooks: Dict[Slot, Hook] = {}
        if library.has_in_names(b"cudaLaunchKernel") == [False]:
            return hooks
        torchs = Extension(library)
        for launcher, address in torchs.launchers:
            if is_plain_launcher(launcher):
                slot = Slot(address)
                slot.require_writable()
                hooks[slot] = Hook(
                    torchs.address(launcher),
                    listener=functools.partial(self._listen, torchs, launcher),
                    notice=lambda kernel, code: None,  # torch's own threads raise by themselves.
                    shared=captures.switch_of_torch,
                    peek=torchs.address("cudaPeekAtLastError"),
                )
        return hooks

    def _listen(
        self, torchs: Extension, launcher: str, frame: Frame, interrupt: Optional[BaseException]
    ) -> int:
        """What torch is told. It ignores that, and reads the flag."""
        launch = Launch(torchs, launcher, frame.words[:])
        # A relaunch clears the flag, and with it any earlier error that torch has yet to read. And
        # a try that was cut short may have relaunched the kernel already.
        may_relaunch = not frame.flag_before and frame.tries == TRIES
        if frame.code == HELD:
            verdict = self._judge(FailedLaunch(launch, HELD, None, may_relaunch))
            if verdict is not None:
                if verdict.failure is not None:
                    lost = Lost(verdict.failure, launch, REFUSED[-1], interrupt)
                    lost_launches.add(threading.get_ident(), lost)
                return 0
            frame.code = launch.make()
        code: int = frame.code
        if code not in REFUSED:
            return code
        is_repeated = may_relaunch and self._repeat(launch)
        if is_repeated or self._judge(FailedLaunch(launch, code, None, may_relaunch)) is not None:
            torchs.clear_error()
            return 0
        if torchs.peek_at_error() != code:  # One of our own calls has failed, and overwritten it.
            launch.make()
        return code
