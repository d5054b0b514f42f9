"""Numba. A refused kernel is linked again, with fewer registers."""

import functools
import importlib
import re
import weakref
from typing import Any, Dict, Hashable, List, MutableMapping

from .._core.ops import Function
from .._core.thread import thread
from .._intercept.attribute import Attribute, Patch
from .._launch.failures import Kernel
from .._launch.ptx import CannotRelaunch
from .._launch.recompile import register_cap
from .._launch.relaunch import Relaunched
from . import jit

_CACHES = ("_cubin_cache", "_linkerinfo_cache", "_cufunc_cache")  # Of a kernel's code library.
_copies: MutableMapping[object, Dict[Hashable, Any]] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=None)
def _name_in(mangled: str) -> str:
    """Return the function's name: the last of the parts after "_ZN", each behind its length."""
    name, rest = mangled, mangled[len("_ZN") :]
    while rest[:1].isdecimal():
        digits = re.split(r"\D", rest)[0]
        end = len(digits) + int(digits)
        name, rest = rest[len(digits) : end], rest[end:]
    return name


def _copy(original: object, **changed: object) -> Any:
    """Copy one of Numba's objects. `copy.copy` would go through its pickle."""
    copy = object.__new__(type(original))
    vars(copy).update(vars(original), **changed)
    return copy


def _capped(kernel: Any, cap: int) -> Any:
    """Link a copy of the kernel, which is in a module of its own."""
    library = kernel._codelibrary
    if library._linking_files:
        raise CannotRelaunch("it is linked with other code, whose variables it may share")
    library = _copy(library, _max_registers=cap, **{name: {} for name in _CACHES})
    copy = _copy(kernel, _codelibrary=library)
    copy.bind()
    return copy


def _guard_launches(native: Function) -> Function:
    @functools.wraps(native)
    def launch(
        kernel: Any, args: Any, griddim: Any, blockdim: Any, *more: Any, **named: Any
    ) -> None:
        if thread.rerun is not None:
            jit.require_no_rerun("Numba", _name_in(kernel.entry_name))
        try:
            native(kernel, args, griddim, blockdim, *more, **named)
        except Exception as error:
            failure = jit.refusal_in(error)
            if failure is None:
                raise
            threads = jit.threads_in(blockdim)

            def again() -> Relaunched:
                cap, copies = register_cap(threads), _copies.setdefault(kernel, {})
                copy = jit.remembered(copies, cap, lambda: _capped(kernel, cap))
                native(copy, args, griddim, blockdim, *more, **named)
                return Relaunched(register_cap=cap)

            name, registers = _name_in(kernel.entry_name), kernel.regs_per_thread
            described = Kernel(name, "Numba", threads, registers, "numba", False)
            jit.relaunch(error, failure, described, again)

    return launch


def patches(cuda: Any) -> List[Patch]:
    if importlib.import_module("numba").config.ENABLE_CUDASIM:
        return []
    kernel_class = importlib.import_module("numba.cuda.dispatcher")._Kernel
    jit.require_names(kernel_class, "launch", "bind", "regs_per_thread")
    library = importlib.import_module("numba.cuda.codegen").CUDACodeLibrary(None, "")
    jit.require_names(library, "_max_registers", "_linking_files", *_CACHES)
    return [Attribute(kernel_class, "launch", _guard_launches)]
