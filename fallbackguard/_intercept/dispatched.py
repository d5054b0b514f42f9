"""The ops that autograd calls from C++, which no patch can see.

A dispatch mode sees them all, but most are views, and each costs a trip into Python. So an ordinary
pass switches on a spare dispatch key instead, at which only the ops that launch have a kernel.
"""

import contextlib
import functools
import sys
from typing import Any, Callable, Dict, Optional, Set, Tuple, TypeVar

import torch

from .._compat import dispatch
from .._compat.compiler import hide_from_compiler
from .._compat.modes import is_transformed
from .._model.ops import Args, Function, op_for
from .._state.process import state
from .table import table

T = TypeVar("T")
_dispatched: Dict[int, Tuple[Any, ...]] = {}  # By id: the op, its function, its key, `_plainly`.


def _plainly(name: str) -> Any:
    """Autograd calls torch's own from C++, where no `__torch_function__` runs."""
    return torch._C.DisableTorchFunction if name.startswith("aten") else contextlib.ExitStack


def _each_op(mode: Any, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    if id(func) not in _dispatched:
        fields = {"below_autograd": True, "takes_guards_name": True}
        op = op_for(func._schema.name, func._op, **fields) if dispatch.launches(func) else None
        _dispatched[id(func)] = (
            func,
            getattr(func, "_op", func),
            table.add(op),
            _plainly(str(func)),
        )
    _, fn, key, as_from_cpp = _dispatched[id(func)]
    if key is not None:
        fn = mode.handlers[key]
    with as_from_cpp():
        return fn(*args, **kwargs) if kwargs else fn(*args)


def _kernel(name: str, switch: Callable[[bool], None]) -> Function:
    """`name` is "namespace::op.overload". The op is looked up when it is first called."""
    key: Any = None
    as_from_cpp = _plainly(name)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal key
        if key is None:
            func = dispatch.overload(name)
            key = table.add(op_for(func._schema.name, func._op, takes_guards_name=True))
        switch(False)
        try:
            with as_from_cpp():
                return table.quick[key](*args, **kwargs)
        finally:
            switch(True)

    return kernel


class _Kernels:
    """Ours at the spare key. They stay for good, and do nothing while it is off."""

    def __init__(self) -> None:
        self._seen: Set[str] = set()
        self._loaded: Optional[Tuple[int, int]] = None

    def register(self, spare: dispatch.SpareKey) -> None:
        loaded = (len(sys.modules), len(torch.ops.loaded_libraries))
        if loaded == self._loaded:
            return
        with state.lock():
            for name in dispatch.all_overloads() - self._seen:
                if op_for(name, bool) is not None and dispatch.has_own_kernel(name):
                    kernel = _kernel(name, spare.switch)
                    hide_from_compiler(kernel)
                    spare.register(name, kernel)
                self._seen.add(name)
            self._loaded = loaded


_kernels = _Kernels()


def watching(run: Callable[[], T], is_careful: bool, makes_graph: bool) -> T:
    """Give each op of a backward pass to the pipeline. With `is_careful` none takes the fast path.

    The key lies above autograd and torch.func, so a pass that they take part in gets the mode.
    """
    spare = None if is_careful or makes_graph or is_transformed() else dispatch.spare_key()
    if spare is not None:
        _kernels.register(spare)
        return spare.call(True, run)
    mode = dispatch.mode_class(_each_op)()
    mode.handlers = table.careful if is_careful else table.quick
    return unwatched(lambda: dispatch.call_with_mode(mode, True, run))


def unwatched(fn: Callable[[], T]) -> T:
    """Python code in a backward pass, such as a checkpoint's, must run as in the forward pass."""
    mode = dispatch.innermost_mode()
    if mode is not None and type(mode) is dispatch.mode_class(_each_op):
        fn = functools.partial(dispatch.call_with_mode, mode, False, fn)
    spare = dispatch.spare_key()
    return spare.call(False, fn) if spare is not None and spare.is_on() else fn()


table.unwatched = unwatched
hide_from_compiler(_each_op)
