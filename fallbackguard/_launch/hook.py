"""The launch hook: the few instructions that stand between an extension and the CUDA runtime.

A ctypes callback would not do. It takes the GIL at every healthy launch, and it swallows any
exception, such as that of a signal's handler. It can also only return, where the hook can end the
extension's call with a C++ exception.

The source is hook_x86_64.S and hook_aarch64.S, which scripts/assemble-hook turns into
hook_code.py. Both take these steps:

    error_before = table.peek() if table.peek else 0
    if shared.is_blocking and table.thread_has_python_state():
        code = BLOCKED
    else:
        code = table.launch(the words)
    if code == 0:
        shared.launch_count += 1
    elif table.thread_has_python_state():
        frame = {words, code, error_before, tries: TRIES}
        with the GIL:
            while table.listener(&frame) raises, and --frame.tries > 0:
                frame.error = the exception
        if it has raised:
            have the main thread call table.notice(0)
        code = frame.code
    else:
        table.kernel = the first word
        have the main thread call table.notice(code)
    if code == THROW:
        jump to table.throw(table.message), as if the extension had called that
    return code

A thread of the extension's own must not wait for the GIL, since its caller may hold the GIL and be
waiting for the thread. So its error is passed on unchanged, and the main thread is told later.
Autograd's threads are not of that kind: torch gives each a Python state as it starts.

A CUDA runtime that is inside a library looks the driver's launchers up. lookup_*.S wraps dlsym and
cuGetProcAddress, so that it finds our hooks instead. That needs no GIL, and so works on any thread:

    if table.handle and table.handle != the first argument:
        jump to table.function
    result = table.function(the arguments)
    found = result if table.handle else what the second argument points to
    replace found by its partner, if it has one in table.pairs
    return result
"""

import ctypes
import mmap
import platform
import threading
from typing import TYPE_CHECKING, Callable, Dict, List, Optional, Union

from .hook_code import HOOK_CODE, LOOKUP_CODE
from .libraries import protect

if TYPE_CHECKING:
    from _ctypes import CFuncPtr

OK = 0
THROW = -1  # The listener's answer that ends the extension's call with a C++ exception.
BLOCKED = -2  # The code that the listener is given for a launch that was not made.
REFUSED = (7, 701)  # CUDA's code for a refusal. CUDA 10.1 renumbered it.
TRIES = 4  # What `Frame.tries` holds when the listener is first called.

_CODE: Dict[str, bytes] = HOOK_CODE  # By `platform.machine()`.
_THROW_RUNTIME_ERROR = "_ZSt21__throw_runtime_errorPKc"  # std::__throw_runtime_error(const char*)
_ONE_NUMBER = ctypes.c_char_p(b"K")  # The format of a call's arguments, for PyObject_CallFunction.
_Word = ctypes.c_uint64
Launcher = ctypes.CFUNCTYPE(ctypes.c_int, *[_Word] * 8)


# The assembly reads the next three structures by the offsets in hook_layout.inc.
class Frame(ctypes.Structure):
    """One launch that failed or was blocked, as the listener sees it.

    If the listener raises, as it may when a signal's handler runs inside it, it is called again.
    """

    _fields_ = [
        ("words", _Word * 11),  # The launcher's arguments. The runtime's have only eight.
        ("code", ctypes.c_int),  # The launcher's error and, in the end, the listener's answer.
        ("tries", ctypes.c_int),
        ("is_answered", ctypes.c_int),
        ("gil", ctypes.c_int),  # What `take_gil` gave.
        ("error", _Word * 3),  # The class, the value and the traceback of what the last try raised.
        ("error_before", ctypes.c_int),  # What `peek` gave before the launch, or 0.
    ]

    def take_error(self) -> Optional[BaseException]:
        """Return the exception that ended the listener's last try, if one did."""
        if not self.error[0]:
            return None
        parts = [ctypes.c_void_p(part) for part in self.error]
        self.error[0] = 0
        try:
            ctypes.pythonapi.PyErr_Restore(*parts)  # ctypes raises what this call leaves.
        except BaseException as error:
            return error
        return None


class Shared(ctypes.Structure):
    """A switch and a counter that several hooks can share."""

    _fields_ = [("is_blocking", _Word), ("launch_count", _Word)]


class _AddressTable(ctypes.Structure):
    """The addresses that one hook's code uses."""

    _fields_ = [
        ("shared", _Word),
        ("launch", _Word),  # The real launcher.
        ("thread_has_python_state", _Word),  # Returns null on a thread that Python never saw.
        ("take_gil", _Word),
        ("release_gil", _Word),
        ("call", _Word),  # `call(function, format, number)` gives null if the function raises.
        ("format", _Word),
        ("drop", _Word),  # Releases what `call` returned.
        ("fetch_error", _Word),
        ("add_pending_call", _Word),  # Needs no GIL.
        ("listener", ctypes.py_object),
        ("notice", ctypes.py_object),
        ("kernel", _Word),  # The first word of the latest launch that `notice` is to hear of.
        ("throw", _Word),
        ("message", _Word),  # The text of the C++ exception.
        ("peek", _Word),  # `cudaPeekAtLastError`, or null.
    ]


_shared = Shared()  # The switch and the counter of the extensions' launch hooks.


def block_launches(on: bool) -> None:
    """Make every hook tell its listener of each launch, with `BLOCKED`, instead of making it.

    A thread on which the listener cannot be called still launches.
    """
    _shared.is_blocking = on


def launch_count() -> int:
    """Return a number that grows whenever a hook's own call of the real launcher succeeds.

    Test it only for inequality: threads may lose each other's increments. A launch that Python
    makes, through `Extension.launch` or the driver, is not counted.
    """
    count: int = _shared.launch_count
    return count


class Hook:
    """Code at `address` that calls the launcher `function`, and tells `listener` of its failures.

    `listener(frame, interrupt)` gives the code for the extension. On the main thread, an exception
    that ends one of its tries is raised as soon as Python code runs again. On any other thread it
    is the next try's `interrupt`, for the listener to pass on.

    `notice(kernel, code)` hears of the failures on threads where `listener` cannot be called.
    `peek` is the address of a function that reads CUDA's last error. `on_any_thread` says that
    nobody holds the GIL while waiting for the library's threads. Making a hook can raise OSError.
    """

    def __init__(
        self,
        function: int,
        listener: Callable[[Frame, Optional[BaseException]], int],
        notice: Callable[[int, int], None],
        shared: Shared = _shared,
        peek: int = 0,
        on_any_thread: bool = False,
    ) -> None:
        self._listener = listener
        self._notice = notice
        self._interrupts: List[BaseException] = []  # Exceptions for the main thread to raise.
        # The table holds bare addresses, so the hook keeps alive whatever the table points to.
        self._shared = shared
        self._messages: Dict[str, bytes] = {}  # Another thread may be about to read an old message.
        python = ctypes.pythonapi
        has_state = python.Py_GetVersion if on_any_thread else python.PyGILState_GetThisThreadState
        self._table = _AddressTable(
            shared=ctypes.addressof(shared),
            launch=function,
            thread_has_python_state=_pointer(has_state),  # The version is never null.
            take_gil=_pointer(python.PyGILState_Ensure),
            release_gil=_pointer(python.PyGILState_Release),
            call=_pointer(python.PyObject_CallFunction),
            format=_pointer(_ONE_NUMBER),
            drop=_pointer(python.Py_DecRef),
            fetch_error=_pointer(python.PyErr_Fetch),
            add_pending_call=_pointer(python.Py_AddPendingCall),
            listener=self._ask,
            notice=self._tell,
            throw=_pointer(getattr(ctypes.PyDLL("libstdc++.so.6"), _THROW_RUNTIME_ERROR)),
            peek=peek,
        )
        self.address = _install(_CODE, self._table, self, _ONE_NUMBER)

    def set_message(self, text: str) -> None:
        """Choose the text of the C++ exception that `THROW` causes."""
        encoded = self._messages.setdefault(text, text.encode(errors="replace"))
        self._table.message = _pointer(ctypes.c_char_p(encoded))

    def _ask(self, address: int) -> None:
        """Call the listener once, for the `Frame` at this address."""
        frame = Frame.from_address(address)
        interrupt = frame.take_error()
        if interrupt is not None and threading.get_ident() == threading.main_thread().ident:
            self._interrupts[:], interrupt = [interrupt], None
        if not frame.is_answered:
            frame.code = self._listener(frame, interrupt)
            frame.is_answered = True

    def _tell(self, code: int) -> None:
        """Run as the main thread's pending call, from which an exception reaches the program."""
        if code:
            self._notice(self._table.kernel, code)
        elif self._interrupts:
            raise self._interrupts.pop()


class _LookupTable(ctypes.Structure):
    """The addresses that one wrapper of a lookup uses."""

    _fields_ = [
        ("function", _Word),
        ("handle", _Word),  # For dlsym, the driver's handle. For cuGetProcAddress, null.
        ("pairs", _Word),  # Each of the driver's addresses and then ours. A null ends them.
    ]


def wrap_lookup(function: int, handle: int, pairs: "ctypes.Array[_Word]") -> int:
    """Return the address of code that calls dlsym or cuGetProcAddress, and swaps what it finds."""
    return _install(LOOKUP_CODE, _LookupTable(function, handle, ctypes.addressof(pairs)), pairs)


def _install(codes: Dict[str, bytes], table: ctypes.Structure, *used: object) -> int:
    """Put this machine's code on a page of its own, and return its address, or raise OSError."""
    machine = platform.machine()
    if machine not in codes or ctypes.sizeof(ctypes.c_void_p) != 8:
        raise OSError(f"there is no launch hook for {machine}")
    # The code finds its table through the word that follows its last instruction.
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    page.write(codes[machine])
    page.write(bytes(_Word(ctypes.addressof(table))))
    code = ctypes.c_char.from_buffer(page)
    protect(ctypes.addressof(code), mmap.PROT_READ | mmap.PROT_EXEC)
    # Nothing is ever freed: a thread may still be inside the code while Python shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, table, used)))
    return ctypes.addressof(code)


def _pointer(value: "Union[CFuncPtr, ctypes.c_char_p]") -> Optional[int]:
    """Return the address of a C function or string."""
    return ctypes.cast(value, ctypes.c_void_p).value
