"""The launch hook's machine code, called directly, in front of the toy runtime."""

import ctypes
import time

import pytest

from fallbackguard import enabled
from fallbackguard._cuda import hook, hook_code

from . import toy

INVALID = 9  # The toy runtime's error for a block with no threads.
Launcher = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 8)
EMPTY_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda arguments: None)


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def words(threads):
    """The arguments of cudaLaunchKernel, for one block."""
    return [address(EMPTY_KERNEL), 1 | 1 << 32, 1, threads | 1 << 32, 1, 0, 0, 0]


class Hooked:
    """A hook that notes what it hears, and whose listener gives `answer` if there is one."""

    def __init__(self, launcher=None, answer=None):
        self.heard = []
        self.noticed = []
        self._answer = answer
        self._launcher = launcher or toy.runtime().cudaLaunchKernel
        self.hook = hook.Hook(address(self._launcher), self._listen, self._notice)
        self.call = Launcher(self.hook.address)

    def _listen(self, frame):
        self.heard.append((frame.words[:], frame.code, frame.tries))
        if self._answer is not None:
            frame.code = self._answer
            frame.tries = 0

    def _notice(self, kernel, code):
        self.noticed.append((kernel, code))

    def call_on_a_foreign_thread(self, first_word):
        """Make the hook a new thread's whole body. Its other seven words are then arbitrary."""
        libc = ctypes.CDLL(None)
        thread = ctypes.c_ulong()
        body = ctypes.c_void_p(self.hook.address)
        assert not libc.pthread_create(ctypes.byref(thread), None, body, ctypes.c_long(first_word))
        assert not libc.pthread_join(thread, None)
        time.sleep(0.01)  # Python makes its pending calls when the main thread retakes the GIL.


@pytest.fixture(autouse=True)
def switches_off():
    yield
    hook.hold(False)
    hook.trust_threads(False)
    if toy.runtime.cache_info().currsize:
        toy.runtime().cudaGetLastError()


def test_python_and_the_assembly_agree_on_the_layout():
    expected = {"THROW": hook.THROW, "HELD": hook.HELD, "TRIES": hook.TRIES}
    for prefix, kind in [("SHARED", hook._Shared), ("TABLE", hook._Table), ("FRAME", hook.Frame)]:
        expected[f"{prefix}_SIZE"] = ctypes.sizeof(kind)
        for name, _ in kind._fields_:
            expected[f"{prefix}_{name.upper()}"] = getattr(kind, name).offset
    assert hook_code.LAYOUT == expected


def test_the_switches_and_the_count_need_no_hook(monkeypatch):
    monkeypatch.setattr(hook, "_CODE", {})
    with pytest.raises(OSError, match="no launch watch"):
        hook.Hook(1, print, print)
    before = hook.launch_count()
    hook.hold(True)
    hook.trust_threads(True)
    assert hook.launch_count() == before


@toy.needs_compiler
def test_every_hook_adds_its_successful_launches_to_one_count():
    first, second = Hooked(), Hooked()
    before = hook.launch_count()
    for made, hooked in enumerate([first, second, first], 1):
        assert hooked.call(*words(32)) == 0
        assert hook.launch_count() == before + made
    assert not first.heard and not second.heard


@toy.needs_compiler
def test_an_extension_s_launches_are_counted_while_it_is_watched(tmp_path):
    launches_twice = toy.through_ctypes(toy.library(), tmp_path)("ignores")
    with enabled():
        before = hook.launch_count()
        assert toy.value_after(launches_twice) == 4
        assert hook.launch_count() == before + 2


@toy.needs_compiler
def test_a_failed_launch_is_not_counted_even_if_the_listener_hides_it():
    hooked = Hooked(answer=0)
    before = hook.launch_count()
    assert hooked.call(*words(0)) == 0
    assert hooked.heard == [(words(0), INVALID, 2)]
    assert hook.launch_count() == before


@toy.needs_compiler
def test_a_launch_that_python_makes_is_not_counted():
    before = hook.launch_count()
    assert Hooked().hook.launch(*words(32)) == 0
    assert hook.launch_count() == before


@toy.needs_compiler
def test_holding_stops_the_launches_of_old_and_new_hooks():
    old = Hooked(answer=0)
    hook.hold(True)
    new = Hooked(answer=0)
    before = (hook.launch_count(), toy.variable("ran").value)
    for hooked in (old, new):
        assert hooked.call(*words(32)) == 0
        assert hooked.heard == [(words(32), hook.HELD, 2)]
    assert (hook.launch_count(), toy.variable("ran").value) == before
    hook.hold(False)
    assert old.call(*words(32)) == 0
    assert hook.launch_count() == before[0] + 1


def test_all_eight_words_arrive_and_a_silent_listener_is_asked_twice():
    sent = [0x0101010101010101 * place for place in range(1, 9)]
    received = []

    def launcher(*given):
        received.extend(given)
        return 701

    hooked = Hooked(Launcher(launcher))
    assert hooked.call(*sent) == 701
    assert received == sent
    assert hooked.heard == [(sent, 701, 2), (sent, 701, 1)]


def test_a_foreign_thread_reaches_the_listener_only_while_threads_are_trusted():
    hooked = Hooked(ctypes.CDLL(None).abs, answer=0)  # `abs` fails with its first word as the code.
    hook.hold(True)
    hooked.call_on_a_foreign_thread(701)
    assert (hooked.heard, hooked.noticed) == ([], [(701, 701)])

    hook.trust_threads(True)
    hooked.call_on_a_foreign_thread(702)
    hook.hold(False)
    hooked.call_on_a_foreign_thread(703)
    assert [(given[0], code) for given, code, _ in hooked.heard] == [(702, hook.HELD), (703, 703)]
    assert len(hooked.noticed) == 1
