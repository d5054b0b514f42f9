"""torch's dispatcher: its ops' schemas, and dispatch modes."""

import functools
import inspect
from typing import Any, Callable, List, TypeVar

import torch

from .interrupts import bracket

T = TypeVar("T")
_C: Any = torch._C

# From torch 2.0 a dispatch mode can watch a backward pass.
has_modes = hasattr(torch.autograd, "set_multithreading_enabled")


@functools.lru_cache(maxsize=None)
def schemas(qualified: str) -> List[str]:
    try:
        return [str(schema) for schema in _C._jit_get_schemas_for_operator(qualified)]
    except RuntimeError:
        return []


@functools.lru_cache(maxsize=None)
def has_autocast_rule(qualified: str) -> bool:
    if not hasattr(_C, "_dispatch_dump"):
        return False
    overloads = [schema.partition("(")[0] for schema in schemas(qualified)]
    dumps = "\n".join(_C._dispatch_dump(overload) for overload in overloads)
    return "\nAutocastCUDA:" in dumps or "\nAutocast:" in dumps


@functools.lru_cache(maxsize=None)
def ops_are_builtins() -> bool:
    """Up to torch 1.11 `torch.ops.x.y` is a plain builtin, though 1.11 has the classes too."""
    return not op_classes() or inspect.isbuiltin(torch.ops.aten.neg)


def op_classes() -> List[type]:
    names = ("OpOverloadPacket", "OpOverload")
    return [getattr(torch._ops, name) for name in names if hasattr(torch._ops, name)]


def qualified_name(op: Any) -> str:
    return vars(op).get("_qualified_op_name") or op._schema.name


@functools.lru_cache(maxsize=None)
def mode_class(handle: Callable[..., Any]) -> Any:
    """Its modes give each op, below autograd, to `handle(mode, func, types, args, kwargs)`."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class EachOp(TorchDispatchMode):
        supports_higher_order_operators = True
        __torch_dispatch__ = handle

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Skipping costs time on each op, and imports torch._dynamo.

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

    return EachOp


def innermost_mode() -> Any:
    depth = getattr(_C, "_len_torch_dispatch_stack", int)()
    return _C._get_dispatch_stack_at(depth - 1) if depth else None


def call_with_mode(mode: Any, wanted: bool, fn: Callable[[], T]) -> T:
    """Call `fn` with the mode put on this thread's stack, or taken off its top.

    `with mode:` would also set globals of torch's, which overlapping threads leave wrong.
    """
    was_there = innermost_mode() is mode

    def place(there: bool) -> None:
        if there and innermost_mode() is not mode:
            _C._push_on_torch_dispatch_stack(mode)
        elif not there and innermost_mode() is mode:
            torch.utils._python_dispatch._pop_mode()

    return bracket(lambda: place(wanted), fn, lambda: place(was_there))
