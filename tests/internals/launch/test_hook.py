"""The launch hook's machine code, called directly, in front of the toy runtime."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fallbackguard import enabled
from fallbackguard._launch import hook, hook_code

from ... import toy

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
        self.count = 8  # Of the words to note.
        self.noticed = []
        self.errors = []  # The listener raises each of these before it answers.
        self._answer = answer
        self._launcher = launcher or toy.runtime().cudaLaunchKernel
        self.hook = hook.Hook(address(self._launcher), self._listen, self._notice)
        self.call = Launcher(self.hook.address)

    def _listen(self, frame, interrupt):
        self.heard.append((frame.words[: self.count], frame.code))
        if self.errors:
            raise self.errors.pop()
        self.interrupt = interrupt
        return frame.code if self._answer is None else self._answer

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
    hook.block_launches(False)
    if toy.runtime.cache_info().currsize:
        toy.runtime().cudaGetLastError()


def test_python_and_the_assembly_agree_on_the_layout():
    expected = {"THROW": hook.THROW, "BLOCKED": hook.BLOCKED, "TRIES": hook.TRIES}
    structures = {"SHARED": hook.Shared, "TABLE": hook._AddressTable, "FRAME": hook.Frame}
    structures["LOOKUP"] = hook._LookupTable
    for prefix, kind in structures.items():
        expected[f"{prefix}_SIZE"] = ctypes.sizeof(kind)
        for name, _ in kind._fields_:
            expected[f"{prefix}_{name.upper()}"] = getattr(kind, name).offset
    assert hook_code.LAYOUT == expected


def test_the_switches_and_the_count_need_no_hook(monkeypatch):
    monkeypatch.setattr(hook, "_CODE", {})
    with pytest.raises(OSError, match="no launch hook"):
        hook.Hook(1, print, print)
    before = hook.launch_count()
    hook.block_launches(True)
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
def test_an_extension_s_launches_are_counted_while_it_is_hooked(tmp_path):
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
    assert hooked.heard == [(words(0), INVALID)]
    assert hook.launch_count() == before


@toy.needs_compiler
def test_blocking_stops_the_launches_of_old_and_new_hooks():
    old = Hooked(answer=0)
    hook.block_launches(True)
    new = Hooked(answer=0)
    before = (hook.launch_count(), toy.variable("ran").value)
    for hooked in (old, new):
        assert hooked.call(*words(32)) == 0
        assert hooked.heard == [(words(32), hook.BLOCKED)]
    assert (hook.launch_count(), toy.variable("ran").value) == before
    hook.block_launches(False)
    assert old.call(*words(32)) == 0
    assert hook.launch_count() == before[0] + 1


def test_all_of_the_driver_s_eleven_words_arrive():
    sent = [0x0101010101010101 * place for place in range(1, 12)]
    Launcher = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 11)
    received = []

    def launcher(*given):
        received.extend(given)
        return 701

    hooked = Hooked(Launcher(launcher))
    hooked.count, hooked.call = 11, Launcher(hooked.hook.address)
    assert hooked.call(*sent) == 701
    assert received == sent
    assert hooked.heard == [(sent, 701)]


def test_a_foreign_thread_never_reaches_the_listener():
    hooked = Hooked(ctypes.CDLL(None).abs, answer=0)  # `abs` fails with its first word as the code.
    hook.block_launches(True)
    hooked.call_on_a_foreign_thread(701)
    assert (hooked.heard, hooked.noticed) == ([], [(701, 701)])


def test_a_listener_that_raises_is_asked_again_and_the_caller_gets_the_exception():
    hooked, error = Hooked(ctypes.CDLL(None).abs, answer=0), TimeoutError("late")
    hooked.errors = [error]
    with pytest.raises(TimeoutError) as caught:
        hooked.call(701, *[0] * 7)
        time.sleep(0)
    assert caught.value is error and len(hooked.heard) == 2 and hooked.interrupt is None


def test_off_the_main_thread_a_listener_that_raises_is_given_its_exception():
    hooked, error = Hooked(ctypes.CDLL(None).abs, answer=0), SystemExit()
    hooked.errors = [error]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(hooked.call, 701, *[0] * 7).result() == 0
    assert hooked.interrupt is error


def test_a_listener_that_always_raises_leaves_the_error_as_it_was():
    hooked = Hooked(ctypes.CDLL(None).abs, answer=0)
    hooked.errors = [ValueError()] * 99
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(hooked.call, 701, *[0] * 7).result() == 701
    assert len(hooked.heard) == hook.TRIES


@toy.needs_compiler
def test_the_listener_is_told_cuda_s_last_error_from_before_the_launch():
    before = []

    def listen(frame, interrupt):
        before.append(frame.error_before)
        return frame.code

    runtime = toy.runtime()
    peek = address(runtime.cudaPeekAtLastError)
    call = Launcher(hook.Hook(address(runtime.cudaLaunchKernel), listen, print, peek=peek).address)
    assert [call(*words(0)), call(*words(0))] == [INVALID, INVALID]
    assert before == [0, INVALID]
