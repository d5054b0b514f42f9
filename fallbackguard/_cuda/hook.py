"""The launch hook: the few instructions that stand between an extension and the CUDA runtime.

A ctypes callback alone would not do. It takes the GIL at every healthy launch, and it can only
return, after which the extension goes on with garbage: DCNv2 then hands wild pointers to cuBLAS,
and a host loop waits for ever. The hook can end the extension's call with a C++ exception.

The source is hook_x86_64.S and hook_aarch64.S, which scripts/assemble-hook turns into
hook_code.py. Both take these steps:

    python_may_be_called() = shared.trusts_threads or table.thread_has_python_state()

    if shared.is_holding and python_may_be_called():
        code = HELD
    else:
        code = table.launch(the eight words)
    if code == 0:
        shared.launch_count += 1
    elif python_may_be_called():
        frame = {words, code, tries: TRIES}
        do table.listener(&frame) while (--frame.tries > 0)
        code = frame.code
    else:
        table.kernel = the first word
        table.add_pending_call(table.notice, code)
    if code == THROW:
        jump to table.throw(table.message), as if the extension had called that
    return code

A thread of the extension's own must not wait for the GIL, since its caller may hold the GIL and be
waiting for the thread. So its error is passed on unchanged, and the main thread is told later.
"""

import ctypes
import mmap
import platform
from typing import TYPE_CHECKING, Callable, Dict, Optional, Union

from .hook_code import CODE
from .libraries import protect

if TYPE_CHECKING:
    from _ctypes import CFuncPtr

THROW = -1  # The listener's answer that ends the extension's call with a C++ exception.
HELD = -2  # The code that the listener is given for a launch that was not made.
TRIES = 2  # What `Frame.tries` holds when the listener is first called.

_CODE: Dict[str, bytes] = CODE  # By `platform.machine()`.
_THROW_RUNTIME_ERROR = "_ZSt21__throw_runtime_errorPKc"  # std::__throw_runtime_error(const char*)
_Word = ctypes.c_uint64
_Launcher = ctypes.CFUNCTYPE(ctypes.c_int, *[_Word] * 8)
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)


# The assembly reads the next three structures by the offsets in hook_layout.inc.
class Frame(ctypes.Structure):
    """One launch that failed or was held, as the listener sees it.

    The listener answers by setting `code`, and `tries` to 0. Ctrl-C can end a callback before its
    first line, so a listener that has not answered is asked again.
    """

    _fields_ = [
        ("words", _Word * 8),  # The launcher's arguments.
        ("code", ctypes.c_int),
        ("tries", ctypes.c_int),
    ]


class _Shared(ctypes.Structure):
    """The switches and the counter that all hooks share."""

    _fields_ = [("is_holding", _Word), ("trusts_threads", _Word), ("launch_count", _Word)]


class _Table(ctypes.Structure):
    """The addresses that one hook's code uses."""

    _fields_ = [
        ("shared", _Word),  # The process's `_Shared`.
        ("launch", _Word),  # The real launcher.
        ("thread_has_python_state", _Word),  # This gives null on a thread that Python never saw.
        ("listener", _Word),
        ("throw", _Word),
        ("message", _Word),  # The text of the C++ exception.
        ("add_pending_call", _Word),  # This needs no GIL, and has the main thread call `notice`.
        ("notice", _Word),
        ("kernel", _Word),  # The first word of the latest launch that `notice` is to hear of.
    ]


_shared = _Shared()


def hold(on: bool) -> None:
    """Make every hook tell its listener of each launch, with `HELD`, instead of making it.

    A thread on which the listener cannot be called still launches.
    """
    _shared.is_holding = on


def trust_threads(on: bool) -> None:
    """Let every hook call its listener on any thread, even one that Python has never seen.

    This is safe only while no thread holds the GIL and waits for one that launches.
    """
    _shared.trusts_threads = on


def launch_count() -> int:
    """A number that grows whenever a hook's own call of the real launcher succeeds.

    Test it only for inequality: threads may lose each other's increments. A launch that Python
    makes, through `Hook.launch` or the driver, is not counted.
    """
    count: int = _shared.launch_count
    return count


class Hook:
    """Code at `address` that calls the launcher `function`, and tells `listener` of its failures.

    `notice(kernel, code)` hears of the failures on threads where `listener` cannot be called.
    `launch` calls the launcher directly. Making a hook can raise OSError.
    """

    def __init__(
        self, function: int, listener: Callable[[Frame], None], notice: Callable[[int, int], None]
    ) -> None:
        machine = platform.machine()
        if machine not in _CODE or ctypes.sizeof(ctypes.c_void_p) != 8:
            raise OSError(f"there is no launch watch for {machine}")

        def pending(code: int) -> int:
            notice(self._table.kernel, code)
            return 0

        self.launch = _Launcher(function)
        # The table holds bare addresses, so the hook keeps alive whatever the table points to.
        self._shared = _shared
        self._listener = _Listener(lambda address: listener(Frame.from_address(address)))
        self._notice = _PendingCall(pending)
        self._messages: Dict[str, bytes] = {}  # Another thread may be about to read an old message.
        self._table = _Table(
            shared=ctypes.addressof(_shared),
            launch=function,
            thread_has_python_state=_pointer(ctypes.pythonapi.PyGILState_GetThisThreadState),
            listener=_pointer(self._listener),
            throw=_pointer(getattr(ctypes.PyDLL("libstdc++.so.6"), _THROW_RUNTIME_ERROR)),
            add_pending_call=_pointer(ctypes.pythonapi.Py_AddPendingCall),
            notice=_pointer(self._notice),
        )

        # The code finds its table through the word that follows its last instruction.
        page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        page.write(_CODE[machine])
        page.write(bytes(_Word(ctypes.addressof(self._table))))
        self._code = ctypes.c_char.from_buffer(page)
        self.address = ctypes.addressof(self._code)
        protect(self.address, mmap.PROT_READ | mmap.PROT_EXEC)
        # A hook is never freed: a thread may still be inside its code while Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def set_message(self, text: str) -> None:
        """Choose the text of the C++ exception that `THROW` causes."""
        encoded = self._messages.setdefault(text, text.encode(errors="replace"))
        self._table.message = _pointer(ctypes.c_char_p(encoded))


def _pointer(value: "Union[CFuncPtr, ctypes.c_char_p]") -> Optional[int]:
    """The address of a C function or string."""
    return ctypes.cast(value, ctypes.c_void_p).value
