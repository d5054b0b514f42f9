"""torch's dispatcher: its ops' schemas, and dispatch modes."""

import functools
import inspect
import re
from typing import Any, Callable, List, Optional, Set, TypeVar

import torch

from .interrupts import bracket

T = TypeVar("T")
_C: Any = torch._C

_NO_KERNEL = re.compile(r"aten::(empty|new_empty|_unsafe_view|sym_|is_|set_|resize_|record_stream)")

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


def launches(func: Any) -> bool:
    """Whether what a mode was given may launch a kernel. A view or a higher-order op does not."""
    is_plain = hasattr(func, "_op") and not getattr(func, "is_view", False)
    return is_plain and not _NO_KERNEL.match(func._schema.name)


def all_overloads() -> Set[str]:
    return set(_C._dispatch_get_all_op_names())


def overload(name: str) -> Any:
    namespace, packet, form = re.split(r"::|\.", name if "." in name else f"{name}.default")
    return getattr(getattr(getattr(torch.ops, namespace), packet), form)


def has_own_kernel(name: str) -> bool:
    """False for a view, and for an op that is only made of other ops."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    if _NO_KERNEL.match(name) or has("CompositeImplicitAutograd") and not has("CUDA"):
        return False
    qualified, _, form = name.partition(".")
    aliases = [argument.alias_info for argument in _C._get_schema(qualified, form).arguments]
    return all(alias is None or alias.is_write for alias in aliases)


class SpareKey:
    """A dispatch key that torch keeps for tests. Autograd's threads inherit whether it is on."""

    _NAME = "TESTING_ONLY_GenericMode"

    def __init__(self) -> None:
        key = _C._dispatch_key_parse(self._NAME)
        # `torch.cond` and its kin dispatch in Python, and must be told to pass the key by.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
        for op in list(torch._ops._higher_order_ops.values()):
            op.fallthrough(key)
        self.switch = functools.partial(_C._dispatch_tls_set_dispatch_key_included, key)
        self.is_on = functools.partial(_C._dispatch_tls_is_dispatch_key_included, key)
        self._libraries = {"_": torch.library.Library("_", "IMPL")}
        self._libraries["_"].fallback(torch.library.fallthrough_kernel, self._NAME)

    def register(self, name: str, kernel: Callable[..., Any]) -> None:
        namespace, _, op = name.partition("::")
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        self._libraries[namespace].impl(op, kernel, self._NAME)

    def call(self, on: bool, fn: Callable[[], T]) -> T:
        before = self.is_on()
        return bracket(lambda: self.switch(on), fn, lambda: self.switch(before))


@functools.lru_cache(maxsize=None)
def spare_key() -> Optional[SpareKey]:
    try:
        is_taken = _C._dispatch_has_backend_fallback(_C._dispatch_key_parse(SpareKey._NAME))
        return None if is_taken else SpareKey()
    except (AttributeError, RuntimeError, TypeError):  # Before torch 2.5.
        return None
