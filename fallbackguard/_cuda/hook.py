"""The few instructions that stand between an extension and the CUDA runtime.

A ctypes callback alone would not do. It takes the GIL at every healthy launch, and it can only
return, after which the extension goes on with garbage: DCNv2 then hands wild pointers to cuBLAS,
and a host loop waits for ever. This code can end the extension's call with a C++ exception.

    code = HELD if table.is_holding and table.knows_python() else table.launch(the eight words)
    if code != 0 and table.knows_python():
        frame = {words, code, tries: 2}
        do table.listener(&frame) while (--frame.tries > 0)
        code = frame.code
    elif code != 0:
        table.kernel = the first word; table.add_pending_call(table.notice, code)
    if code == THROW: jump to table.throw(table.message), as if the caller had called that
    return code

A thread of the extension's own must not wait for the GIL, since its caller may hold that and be
waiting for the thread. So its error is passed on as it is, and the main thread is told later.
"""

import ctypes
import mmap
import platform
import struct
from typing import Any, Callable, Dict

from .libraries import protect

THROW = -1
HELD = -2  # The code that the listener is given for a launch that was not made.

# The address of the table comes straight after the code.
_CODE = {
    "x86_64": (
        "f30f1efa 53 50 ff742420"  # endbr64; push rbx; push rax; push [rsp+32]
        "ff742420 4151 4150 51 52"  # push [rsp+32]; push r9; push r8; push rcx; push rdx
        "56 57 488b1d96000000 50"  # push rsi; push rdi; mov rbx,[rip+table]; push rax
        "48837b0800 740d ff5310"  # cmp [rbx+8],0; je go; call [rbx+16]
        "4885c0 b8feffffff 7530"  # test rax,rax; mov eax,-2; jnz failed
        "488b7c2408 488b742410"  # go: mov rdi,[rsp+8]; mov rsi,[rsp+16]
        "488b542418 488b4c2420"  # mov rdx,[rsp+24]; mov rcx,[rsp+32]
        "4c8b442428 4c8b4c2430"  # mov r8,[rsp+40]; mov r9,[rsp+48]
        "ff742440 ff742440 ff13"  # push [rsp+64]; push [rsp+64]; call [rbx]
        "4883c410 85c0 743c"  # add rsp,16; test eax,eax; jz done
        "89442448 c744244c02000000"  # failed: mov [rsp+72],eax; mov [rsp+76],2
        "ff5310 4885c0 7516"  # call [rbx+16]; test rax,rax; jnz ask
        "488b442408 48894340"  # mov rax,[rsp+8]; mov [rbx+64],rax
        "488b7b38 8b742448 ff5330"  # mov rdi,[rbx+56]; mov esi,[rsp+72]; call [rbx+48]
        "eb0e"  # jmp out
        "488d7c2408 ff5318 ff4c244c"  # ask: lea rdi,[rsp+8]; call [rbx+24]; dec [rsp+76]
        "7ff2"  # jg ask
        "8b442448"  # out: mov eax,[rsp+72]
        "4889d9 4883c450 5b 83f8ff"  # done: mov rcx,rbx; add rsp,80; pop rbx; cmp eax,-1
        "7401 c3"  # je throw; ret
        "488b7928 ff6120"  # throw: mov rdi,[rcx+40]; jmp [rcx+32]
    ),
    "aarch64": (
        "fd7bbaa9 fd030091 f32f00f9"  # stp x29,x30,[sp,-96]!; mov x29,sp; str x19,[sp,88]
        "e00701a9 e20f02a9 e41703a9"  # stp x0,x1,[sp,16]; stp x2,x3,[sp,32]; stp x4,x5,[sp,48]
        "e61f04a9 73050058 700640f9"  # stp x6,x7,[sp,64]; ldr x19,table; ldr x16,[x19,8]
        "d00000b4 700a40f9 00023fd6"  # cbz x16,go; ldr x16,[x19,16]; blr x16
        "1f0000f1 20008012 01010054"  # cmp x0,0; mov w0,-2; b.ne failed
        "e00741a9 e20f42a9"  # go: ldp x0,x1,[sp,16]; ldp x2,x3,[sp,32]
        "e41743a9 e61f44a9 700240f9"  # ldp x4,x5,[sp,48]; ldp x6,x7,[sp,64]; ldr x16,[x19]
        "00023fd6 80020034"  # blr x16; cbz w0,done
        "41008052 e0070a29 700a40f9"  # failed: mov w1,2; stp w0,w1,[sp,80]; ldr x16,[x19,16]
        "00023fd6 e00000b5 e00b40f9"  # blr x16; cbnz x0,ask; ldr x0,[sp,16]
        "602200f9 700243a9 e15340b9"  # str x0,[x19,64]; ldp x16,x0,[x19,48]; ldr w1,[sp,80]
        "00023fd6 08000014"  # blr x16; b out
        "e0430091 700e40f9 00023fd6"  # ask: add x0,sp,16; ldr x16,[x19,24]; blr x16
        "e15740b9 21040071 e15700b9"  # ldr w1,[sp,84]; subs w1,w1,1; str w1,[sp,84]
        "4cffff54"  # b.gt ask
        "e05340b9"  # out: ldr w0,[sp,80]
        "700642a9 f32f40f9"  # done: ldp x16,x1,[x19,32]; ldr x19,[sp,88]
        "fd7bc6a8 1f040031 40000054"  # ldp x29,x30,[sp],96; cmn w0,1; b.eq throw
        "c0035fd6"  # ret
        "e00301aa 00021fd6 1f2003d5"  # throw: mov x0,x1; br x16; nop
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


_FIELDS = "launch is_holding knows_python listener throw message add_pending_call notice kernel"


class _Table(ctypes.Structure):
    _fields_ = [(name, _Word) for name in _FIELDS.split()]


class Hook:
    """Calls `function`, and tells of its failures. Making one can raise OSError.

    `notice(kernel, code)` hears of those on threads that the `listener` cannot be called on.
    """

    def __init__(
        self, function: int, listener: Callable[[Frame], None], notice: Callable[[int, int], None]
    ) -> None:
        if platform.machine() not in _CODE or ctypes.sizeof(ctypes.c_void_p) != 8:
            raise OSError(f"there is no launch watch for {platform.machine()}")
        self.launch = _Launch(function)
        self._listener = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
            lambda address: listener(Frame.from_address(address))
        )

        def pending(code: int) -> int:
            notice(self._table.kernel, code)
            return 0

        self._notice = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(pending)
        self._table: Any = _Table(
            launch=function,
            listener=_pointer(self._listener),
            throw=_pointer(getattr(ctypes.PyDLL("libstdc++.so.6"), _THROW_RUNTIME_ERROR)),
            add_pending_call=_pointer(ctypes.pythonapi.Py_AddPendingCall),
            notice=_pointer(self._notice),
        )
        self.trust_threads(False)
        self._messages: Dict[str, bytes] = {}  # Another thread may be about to read any of them.

        page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        page.write(bytes.fromhex(_CODE[platform.machine()]))
        page.write(struct.pack("Q", ctypes.addressof(self._table)))
        self._code = ctypes.c_char.from_buffer(page)
        self.address = ctypes.addressof(self._code)
        protect(self.address, mmap.PROT_READ | mmap.PROT_EXEC)
        # A thread may still be inside this code while the interpreter is being taken down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def hold(self, on: bool) -> None:
        """While this is on, no launch is made, and the listener hears of each."""
        self._table.is_holding = on

    def trust_threads(self, on: bool) -> None:
        """While this is on, any thread may take the GIL. `Py_GetPlatform` never gives null."""
        api = ctypes.pythonapi
        self._table.knows_python = _pointer(
            api.Py_GetPlatform if on else api.PyGILState_GetThisThreadState
        )

    def set_message(self, text: str) -> None:
        self._table.message = _pointer(
            self._messages.setdefault(text, text.encode(errors="replace"))
        )


def _pointer(value: object) -> int:
    return ctypes.cast(value, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
