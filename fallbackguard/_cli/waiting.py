"""Running the program in a child, while this process waits for it and passes signals on."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from typing import NoReturn, Optional

_PASSED_ON = (
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_SECONDS_TO_DIE = 0.1
_PR_SET_PDEATHSIG = 1


def fork() -> int:
    """`os.fork`, with a child that does not outlive this process. Call `wait_for` next."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # Until `wait_for` is ready.
    inherited = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # SIG_IGN would lose the status.
    child = os.fork()
    if not child:
        signal.signal(signal.SIGCHLD, inherited)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    return child


class _Relay:
    """Passes on a signal that was for this process alone.

    Ctrl-C, `killpg` and systemd reach the child by themselves, and a second signal would cut its
    clean-up short. Nothing in a signal says who else got it, so an idle `cat` stands by as a
    witness: if that dies too, the signal was for everyone.
    """

    def __init__(self, child: int) -> None:
        self._child = child
        self._witness: Optional["subprocess.Popen[bytes]"] = None

    def call_a_witness(self) -> None:
        if self._witness is None or self._witness.poll() is not None:
            self._witness = None
            with contextlib.suppress(OSError):  # With no witness, every signal is passed on.
                self._witness = subprocess.Popen(
                    ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env={}
                )

    def pass_on(self, number: int, frame: object) -> None:
        witness = self._witness
        time.sleep(_SECONDS_TO_DIE)
        was_for_all = witness is not None and witness.poll() is not None
        with contextlib.suppress(ProcessLookupError):
            if not was_for_all or os.getpgid(self._child) != os.getpgrp():
                os.kill(self._child, number)
        self.call_a_witness()


def wait_for(child: int) -> int:
    """Pass signals on until the child ends. The result is its exit status, or minus its signal."""
    relay = _Relay(child)
    for number in _PASSED_ON:
        signal.signal(number, relay.pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Only the child's core is of any use.
    relay.call_a_witness()
    _, status = os.waitpid(child, 0)
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def end_like(status: int) -> NoReturn:
    """End as the child did. To systemd, death by SIGTERM is a clean stop, and status 143 is not."""
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)
