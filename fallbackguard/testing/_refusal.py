"""Simulated refused launches. They happen underneath each op, where a real one would."""

import contextlib
import functools
from typing import Any, Iterator, Sequence

import torch

from .._compat import dispatch
from .._compat.modes import is_symbolic
from .._cuda.flag import flag
from .._intercept.backward import EngineProxy
from .._intercept.patches import OFF, QUICK, Attribute, patches
from .._intercept.table import table
from .._model import containers
from .._model.calls import describe
from .._model.ops import Args, Op, ScriptOp, op_for
from .._model.options import op_names
from .._state.log import warn
from .._state.process import state, thread
from ._devices import choose
from ._launches import Refusal, active, check_launch, refuses, runtime, spoil

# They read no flag.
_COPIES = ("to", "cpu", "cuda", "item", "tolist", "tensor", "as_tensor", "_to_copy", "empty_like")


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
    named = {name.partition("[")[0] for refusal in active for name in refusal.names}
    is_script, backward = isinstance(op, ScriptOp), f"{op.name}_backward"
    matters = is_script or runtime.pending or not named.isdisjoint((op.name, backward, "*"))
    if not matters or thread.rerun is not None or is_symbolic():
        return op.fn(*args, **kwargs)
    call = describe(op, args, kwargs)
    if call.device is None:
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
    is_dispatched = op.takes_guards_name  # The mode below refuses those.
    return op if is_dispatched else op.but(fn=functools.partial(_launch, op))


def _each_op(mode: Any, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
    fn = getattr(func, "_op", func)
    op = op_for(func._schema.name, fn) if dispatch.launches(func) else None
    return _launch(op, *args, **kwargs or {}) if op else fn(*args, **kwargs or {})


class _Engine(EngineProxy):
    """Its mode goes on the stack first, and so lies underneath the one that guards the pass."""

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self._engine.run_backward, *args, **kwargs)
        if not dispatch.has_modes or thread.rerun is not None or is_symbolic():
            return run()
        return dispatch.call_with_mode(dispatch.mode_class(_each_op)(), True, run)


_engine = Attribute(torch.autograd.Variable, "_execution_engine", _Engine)


def _update() -> None:
    if active:
        patches.need(runtime, QUICK)
    _engine.switch(bool(active))
    table.put_underneath(_refusable if active else lambda op: op)
    flag.include(runtime, lambda: bool(active))
    if not active:
        patches.need(runtime, OFF)


@contextlib.contextmanager
def refusing(ops: Sequence[str]) -> Iterator[Refusal]:
    if not ops:
        raise TypeError("refuse() takes the names of the ops to refuse")
    refusal = Refusal(op_names("refuse", ops))
    choose()
    warn("simulated", f"Simulating refused launches of {', '.join(map(str, ops))}.", ops=list(ops))
    try:
        with state.lock():
            active.append(refusal)
            _update()
        yield refusal
    finally:
        with state.lock():
            active.remove(refusal)
            _update()
        runtime.clear()
