"""Simulated refused launches. They happen underneath each op, where a real one would."""

import contextlib
import functools
import threading
from typing import Any, Iterable, Iterator, List, Sequence

import torch

from .._compat import dispatch
from .._compat.cpython import Truth
from .._compat.devices import CPU, is_accelerator
from .._compat.modes import is_symbolic
from .._cuda.flag import flag
from .._intercept.patches import OFF, QUICK, Attribute, patches
from .._intercept.table import table
from .._model import containers
from .._model.calls import describe
from .._model.ops import Args, Op, ScriptOp, op_for
from .._model.options import op_names
from .._state.log import warn
from .._state.process import Rerun, state, thread
from ._devices import choose

MESSAGE = "CUDA error: too many resources requested for launch (simulated)"
# They read no flag.
_COPIES = ("to", "cpu", "cuda", "item", "tolist", "tensor", "as_tensor", "_to_copy", "empty_like")


class Refusal:
    """`count` is how many launches it has refused."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names, self.count = frozenset(names), 0


class _Runtime(threading.local):
    """Like CUDA's, it has an error flag for each thread."""

    pending = False

    @property
    def is_set(self) -> Any:
        return Truth(lambda: self.pending)

    def text(self) -> str:
        return MESSAGE

    def clear(self) -> None:
        self.pending = False


_active: List[Refusal] = []
_runtime = _Runtime()


def refuses(names: Sequence[str]) -> bool:
    for refusal in _active:
        if not refusal.names.isdisjoint(names) or ("*" in refusal.names and names):
            with state.lock():
                refusal.count += 1
            return True
    return False


def check_launch(names: Sequence[str], reads_the_flag: bool = True) -> None:
    """What one of torch's own kernels does: launch, then read the flag."""
    if refuses(names) or (reads_the_flag and _runtime.pending):
        _runtime.clear()
        raise RuntimeError(MESSAGE)


def spoil(result: Any) -> Any:
    """What a launch that nobody checks leaves behind."""
    tensors = containers.tensors(result)
    thread.call(lambda: [t.data.zero_() for t in tensors], rerun=Rerun(CPU), suspended=True)
    _runtime.pending = True
    return result


def _refuse_backward(name: str, result: Any) -> None:
    """With no dispatch modes, a hook on the op's node is the only way into the backward pass."""

    def hook(*gradients: Any) -> None:
        if thread.rerun is None:
            check_launch([name])

    for tensor in containers.tensors(result):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_hook(hook)


def _launch(__op: Op, *args: Any, **kwargs: Any) -> Any:
    op = __op
    named = {name.partition("[")[0] for refusal in _active for name in refusal.names}
    is_script, backward = isinstance(op, ScriptOp), f"{op.name}_backward"
    matters = is_script or _runtime.pending or not named.isdisjoint((op.name, backward, "*"))
    if not matters or thread.rerun is not None or is_symbolic():
        return op.fn(*args, **kwargs)
    call = describe(op, args, kwargs)
    if call.device is None or not is_accelerator(call.device):
        return op.fn(*args, **kwargs)
    if isinstance(op, ScriptOp):  # Up front, since TorchScript would drop an exception's text.
        check_launch(list(op.node_names))
    elif op.qualified.startswith(("aten::", "torchvision::")):
        names = [op.name, *(f"{op.name}[{option}]" for option in call.key.options)]
        check_launch(names, reads_the_flag=op.name not in _COPIES)
    elif call.device.type != "lazy" and refuses([op.name]):  # That device does this itself.
        return spoil(op.fn(*args, **kwargs))
    result = op.fn(*args, **kwargs)
    if backward in named and not (dispatch.has_modes and dispatch.schemas(f"aten::{backward}")):
        _refuse_backward(backward, result)
    return result


def _refusable(op: Op) -> Op:
    return op if op.below_autograd else op.but(fn=functools.partial(_launch, op))


def _each_op(mode: Any, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    fn = getattr(func, "_op", func)
    launches = fn is not func and not getattr(func, "is_view", False)
    op = op_for(func._schema.name, fn) if launches else None
    return _launch(op, *args, **kwargs or {}) if op else fn(*args, **kwargs or {})


class _Engine:
    """Its mode goes on the stack first, and so lies underneath the one that guards the pass."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self._engine.run_backward, *args, **kwargs)
        if not dispatch.has_modes or thread.rerun is not None or is_symbolic():
            return run()
        return dispatch.call_with_mode(dispatch.mode_class(_each_op)(), True, run)


_engine = Attribute(torch.autograd.Variable, "_execution_engine", _Engine)


def _update() -> None:
    if _active:
        patches.need(_runtime, QUICK)
    _engine.switch(bool(_active))
    table.put_underneath(_refusable if _active else lambda op: op)
    flag.others[:] = [_runtime] if _active else []
    flag.bind()
    if not _active:
        patches.need(_runtime, OFF)


@contextlib.contextmanager
def refusing(ops: Sequence[str]) -> Iterator[Refusal]:
    if not ops:
        raise TypeError("refuse() takes the names of the ops to refuse")
    refusal = Refusal(op_names("refuse", ops))
    choose()
    warn("simulated", f"Simulating refused launches of {', '.join(map(str, ops))}.", ops=list(ops))
    try:
        with state.lock():
            _active.append(refusal)
            _update()
        yield refusal
    finally:
        with state.lock():
            _active.remove(refusal)
            _update()
        _runtime.clear()
