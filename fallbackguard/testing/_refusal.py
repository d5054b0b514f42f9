"""Simulated refused launches."""

import contextlib
import threading
from typing import Any, Iterable, Iterator, List, Sequence

import torch

from .. import _compat
from .._api.scopes import all_patches
from .._cuda.flag import flag
from .._model import containers as _containers
from .._model.ops import CALLABLE, EXTENSION, Args, Kwargs, Op, describe
from .._model.options import op_names
from .._state import process as _state
from .._state.ledger import warn
from .._state.process import during
from ._devices import choose

MESSAGE = "CUDA error: too many resources requested for launch (simulated)"
_COPIES = ("to", "cpu", "cuda", "item", "tolist", "tensor", "as_tensor")  # They read no flag.


class Refusal:
    """`count` is how many launches it has refused."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names, self.count = frozenset(names), 0


class _Pending(threading.local):
    def __init__(self) -> None:
        self.texts: List[str] = []


_active: List[Refusal] = []
_pending = _Pending()
_counting = threading.Lock()


def refuses(names: Sequence[str]) -> bool:
    for refusal in _active:
        if not refusal.names.isdisjoint(names) or ("*" in refusal.names and names):
            with _counting:
                refusal.count += 1
            return True
    return False


def check_launch(names: Sequence[str]) -> None:
    """What one of torch's own kernels does: launch, then read the flag."""
    if refuses(names) or _pending.texts:
        _pending.texts.clear()
        raise RuntimeError(MESSAGE)


def is_unchecked(qualified: str) -> bool:
    return not qualified.startswith(("aten::", "torchvision::"))


def spoil(result: Any) -> Any:
    """What a launch that nobody checks leaves behind."""
    with torch.no_grad(), during(rerun=_compat.CPU):
        for tensor in _containers.tensors(result):
            tensor.data.zero_()
    _pending.texts[:] = [MESSAGE]
    return result


def _refuse_backward(name: str, result: Any) -> None:
    """With no dispatch modes, a hook on the op's node is the only way into the backward pass."""

    def hook(*gradients: Any) -> None:
        check_launch([name])

    for tensor in _containers.tensors(result):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_hook(hook)


def _launch(op: Op, args: Args, kwargs: Kwargs) -> Any:
    call = describe(op, args, kwargs)
    device = call.device
    if device is None or op.is_backward or _compat.is_symbolic():
        return op.fn(*args, **kwargs)
    if op.inner_names:  # Up front, since TorchScript would drop a Python exception's text.
        check_launch(op.inner_names)
    elif op.kind == EXTENSION and is_unchecked(op.qualified):
        if device.type != "lazy" and refuses([op.name]):
            return spoil(op.fn(*args, **kwargs))
    elif op.kind == CALLABLE:
        pass  # It fails if an op inside it does.
    elif refuses([op.name, *(f"{op.name}[{option}]" for option in call.key.options)]):
        _pending.texts.clear()
        raise RuntimeError(MESSAGE)
    elif op.name not in _COPIES:
        check_launch([])
    result = op.fn(*args, **kwargs)
    backward = f"{op.name}_backward"
    if op.kind != CALLABLE and any(backward in refusal.names for refusal in _active):
        if not _compat.has_modes or not _compat.schemas(f"aten::{backward}"):
            _refuse_backward(backward, result)
    return result


def _update() -> None:
    names = {name for refusal in _active for name in refusal.names}
    names |= {name.partition("[")[0] for name in names}
    forwards = {name[: -len("_backward")] for name in names if name.endswith("_backward")}
    _state.watch(__name__, names | forwards)
    _state.simulate = _launch if _active else None
    flag.simulate((lambda: _pending.texts) if _active else None, always_look="*" in names)


@contextlib.contextmanager
def refusing(ops: Sequence[str]) -> Iterator[Refusal]:
    if not ops:
        raise TypeError("refuse() takes the names of the ops to refuse")
    refusal = Refusal(op_names("refuse", ops))
    choose()
    warn("simulated", f"Simulating refused launches of {', '.join(map(str, ops))}.", ops=list(ops))
    with all_patches():
        with _state.lock:
            _active.append(refusal)
            _update()
        try:
            yield refusal
        finally:
            with _state.lock:
                _active.remove(refusal)
                _update()
            _pending.texts.clear()
