"""CuPy. A refused `RawKernel`, which `RawModule` gives too, is compiled with fewer registers."""

import importlib
from typing import Any, Dict, Hashable, List

from .._compat.cpython import writable
from .._core.ops import Function
from .._core.thread import thread
from .._intercept.attribute import Attribute, Patch
from .._launch import driver, ptx
from .._launch.failures import Kernel
from .._launch.ptx import CannotRelaunch
from .._launch.recompile import register_cap
from .._launch.relaunch import Relaunched
from . import jit

_SETTINGS = ("max_dynamic_shared_size_bytes", "preferred_shared_memory_carveout")
_copies: Dict[Hashable, Any] = {}


def _ptx_of(state: Dict[str, Any]) -> str:
    """Compile a kernel's source to PTX, since CuPy keeps only machine code."""
    core = importlib.import_module("cupy._core.core")
    with_headers = getattr(core, "assemble_cupy_compiler_options", tuple)  # From CuPy 13.4.
    options = (*with_headers(state["options"]), "-default-device")
    program = importlib.import_module("cupy.cuda.compiler")._NVRTCProgram(
        state["code"], name_expressions=state["name_expressions"]
    )
    text, _ = program.compile((*options, f"-arch=compute_{driver.capability()}"))
    return text if isinstance(text, str) else str(text, "latin-1")


def _capped(state: Dict[str, Any], cap: int) -> Any:
    """Compile a copy of the kernel, which is in a module of its own."""
    if state["code"] is None:
        raise CannotRelaunch(f"it was loaded from {state['file_path']}, and has no source")
    ptx.Module(_ptx_of(state)).code_of(state["name"])  # This raises if it shares a variable.
    options = [each for each in state["options"] if "maxrregcount" not in each]
    copy = importlib.import_module("cupy").RawKernel(state["code"], state["name"])
    copy.__setstate__(dict(state, options=(*options, f"--maxrregcount={cap}")))
    copy.compile()
    return copy


def _guard_calls(native: Function) -> Function:
    def call(kernel: Any, grid: Any, block: Any, args: Any, **options: Any) -> None:
        if thread.rerun is not None:
            jit.require_no_rerun("CuPy", kernel.name)
        try:
            native(kernel, grid, block, args, **options)
        except Exception as error:
            failure = jit.refusal_in(error)
            if failure is None:
                raise
            state, threads = kernel.__getstate__(), jit.threads_in(block)

            def launch() -> Relaunched:
                cap = register_cap(threads)
                copy = jit.remembered(_copies, (*state.values(), cap), lambda: _capped(state, cap))
                for name in _SETTINGS:
                    if getattr(copy, name) != getattr(kernel, name):
                        setattr(copy, name, getattr(kernel, name))
                native(copy, grid, block, args, **options)
                return Relaunched(register_cap=cap)

            name = ptx.short_name(kernel.name)
            described = Kernel(name, "CuPy", threads, kernel.num_regs, "cupy", False)
            jit.relaunch(error, failure, described, launch)

    return call


class _OfBuiltinClass(Attribute):
    def switch(self, on: bool) -> None:
        with writable(self._owner):
            super().switch(on)


def patches(cupy: Any) -> List[Patch]:
    jit.require_names(cupy.RawKernel, "__setstate__", "compile", *_SETTINGS)
    jit.require_names(importlib.import_module("cupy.cuda.compiler"), "_NVRTCProgram")
    importlib.import_module("cupy._core.core")
    return [_OfBuiltinClass(cupy.RawKernel, "__call__", _guard_calls)]
