"""The few instructions that stand between an extension and the CUDA runtime.

A ctypes callback alone would not do. It takes the GIL at every healthy launch, and it can only
return, after which the extension goes on with garbage: DCNv2 then hands wild pointers to cuBLAS,
and a host loop waits for ever. This code can end the extension's call with a C++ exception.

    code = table.launch(the caller's eight words)
    if code != 0:
        frame = {words, code, tries: 2}
        do table.listener(&frame) while (--frame.tries > 0)
        code = frame.code
    if code == THROW: jump to table.throw(table.message), as if the caller had called that
    return code
"""

import ctypes
import mmap
import platform
import struct
from typing import Callable, Dict

from .libraries import protect

THROW = -1
HELD = -2  # The code that the listener is given for a launch that was not made.

# Each is the hook, then a function that returns HELD. The address of the table comes last.
_CODE = {
    "x86_64": (
        "f30f1efa"  # endbr64
        "50"  # push rax: room for the code and the tries
        "ff742418 ff742418"  # push the two arguments that came on the stack
        "4151 4150 51 52 56 57"  # push r9, r8, rcx, rdx, rsi, rdi
        "ff742438 ff742438"  # push those two again, for the call
        "488b054d000000 ff10"  # call table.launch
        "85c0 7425"  # if it gave 0, go to done
        "89442450 c744245402000000"  # frame.code = eax, frame.tries = 2
        "488d7c2410 488b052f000000 ff5008"  # ask: call table.listener(&frame)
        "ff4c2454 7feb"  # if --frame.tries > 0, go to ask
        "8b442450"  # eax = frame.code
        "4883c458"  # done: drop the frame
        "83f8ff 7401 c3"  # return, unless eax is THROW
        "488b0511000000 488b7818 ff6010",  # jump to table.throw(table.message)
        "f30f1efa b8feffffff c3",
    ),
    "aarch64": (
        "fd7bbaa9 fd030091"  # push a frame of 96 bytes
        "e00701a9 e20f02a9 e41703a9 e61f04a9"  # store x0 to x7 in it
        "10030058 100240f9 00023fd6"  # call table.launch
        "60010034"  # if it gave 0, go to done
        "41008052 e0070a29"  # frame.code = w0, frame.tries = 2
        "e0430091 30020058 100640f9 00023fd6"  # ask: call table.listener(&frame)
        "e0074a29 21040071 e15700b9 2cffff54"  # w0 = frame.code; if --frame.tries > 0, go to ask
        "fd7bc6a8"  # done: drop the frame
        "1f040031 40000054 c0035fd6"  # return, unless w0 is THROW
        "d0000058 100241a9 00021fd6",  # jump to table.throw(table.message)
        "20008012 c0035fd6 1f2003d5",
    ),
}
_THROW_RUNTIME_ERROR = "_ZSt21__throw_runtime_errorPKc"
_Word = ctypes.c_uint64
_Launch = ctypes.CFUNCTYPE(ctypes.c_int, *[_Word] * 8)


class Frame(ctypes.Structure):
    """The listener answers by setting `code`, and `tries` to 0.

    Ctrl-C can end a callback before its first line, so one that has not answered is asked again.
    """

    _fields_ = [("words", _Word * 8), ("code", ctypes.c_int), ("tries", ctypes.c_int)]


class Hook:
    """Calls `function`, and tells `listener` if it fails. Making one can raise OSError."""

    def __init__(self, function: int, listener: Callable[[Frame], None]) -> None:
        if platform.machine() not in _CODE or ctypes.sizeof(ctypes.c_void_p) != 8:
            raise OSError(f"there is no launch watch for {platform.machine()}")
        hook, held = map(bytes.fromhex, _CODE[platform.machine()])
        self._function, self.launch = function, _Launch(function)
        self._listener = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
            lambda address: listener(Frame.from_address(address))
        )
        throw = getattr(ctypes.PyDLL("libstdc++.so.6"), _THROW_RUNTIME_ERROR)
        self._table = (_Word * 4)(function, _pointer(self._listener), _pointer(throw), 0)
        self._messages: Dict[str, bytes] = {}  # Another thread may be about to read any of them.

        page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        page.write(hook + held + struct.pack("Q", ctypes.addressof(self._table)))
        self._code = ctypes.c_char.from_buffer(page)
        self.address = ctypes.addressof(self._code)
        self._held = self.address + len(hook)
        protect(self.address, mmap.PROT_READ | mmap.PROT_EXEC)
        # A thread may still be inside this code while the interpreter is being taken down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def hold(self, on: bool) -> None:
        """While this is on, no launch is made, and the listener hears of each."""
        self._table[0] = self._held if on else self._function

    def set_message(self, text: str) -> None:
        self._table[3] = _pointer(self._messages.setdefault(text, text.encode(errors="replace")))


def _pointer(value: object) -> int:
    return ctypes.cast(value, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
