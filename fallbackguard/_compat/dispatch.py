"""torch's dispatcher: its ops' schemas, and dispatch modes."""

import contextlib
import functools
import inspect
import re
from typing import Any, Callable, ContextManager, Dict, List, Optional, Set, TypeVar

import torch

from .features import has, probe

T = TypeVar("T")
_C: Any = torch._C

_NO_KERNEL = re.compile(r"aten::(empty|new_empty|_unsafe_view|sym_|is_|set_|resize_|record_stream)")

# From torch 2.0 a dispatch mode can see a backward pass.
has_modes = has("autograd.set_multithreading_enabled")
# `with without_torch_function():` is a block in which ops run as they do when C++ calls them.
without_torch_function: Callable[[], ContextManager[Any]] = probe("_C.DisableTorchFunction")
_dump = probe("_C._dispatch_dump")
is_profiling: Callable[[], bool] = probe("_C._autograd._profiler_enabled", bool)
_count_modes: Callable[[], int] = probe("_C._len_torch_dispatch_stack", int)


@functools.lru_cache(maxsize=None)
def schemas(qualified: str) -> List[str]:
    """List the signatures of an op's overloads. A name that torch does not know has none."""
    try:
        return [str(schema) for schema in _C._jit_get_schemas_for_operator(qualified)]
    except RuntimeError:
        return []


@functools.lru_cache(maxsize=None)
def has_autocast_rule(qualified: str) -> bool:
    if _dump is None:
        return False
    overloads = [schema.partition("(")[0] for schema in schemas(qualified)]
    dumps = "\n".join(_dump(overload) for overload in overloads)
    return "\nAutocastCUDA:" in dumps or "\nAutocast:" in dumps


@functools.lru_cache(maxsize=None)
def ops_are_builtins() -> bool:
    """Whether `torch.ops.x.y` is a plain builtin. It is up to 1.11, which has the classes too."""
    return not op_classes() or inspect.isbuiltin(torch.ops.aten.neg)


def op_classes() -> List[type]:
    """List the classes of `torch.ops.x.y` and of its overloads."""
    found = [probe("_ops.OpOverloadPacket"), probe("_ops.OpOverload")]
    return [kind for kind in found if kind is not None]


def qualified_name(op: Any) -> str:
    """Return the "namespace::name" of an instance of `op_classes`."""
    name: str = vars(op).get("_qualified_op_name") or op._schema.name
    return name


def cpp_function(func: Any) -> Callable[..., Any]:
    """Return the C++ function behind an overload, which no patch of ours sees.

    A higher-order op, such as `torch.cond`, has none and stands for itself.
    """
    function: Callable[..., Any] = func._op if isinstance(func, torch._ops.OpOverload) else func
    return function


def decomposition_of(name: str) -> Optional[Callable[..., Any]]:
    """Return torch 2's decomposition of an overload. The first call takes a second or so."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(overload(name))


def map_tree(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `fn` to each leaf of an op's arguments or results."""
    from torch.utils._pytree import tree_map

    return tree_map(fn, tree)


@functools.lru_cache(maxsize=None)
def mode_class(handle: Callable[..., Any]) -> Any:
    """Make a mode class that gives each op, below autograd, to `handle(mode, func, types, ...)`."""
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


def active_modes() -> List[Any]:
    """List this thread's dispatch modes, from the outermost."""
    return [_C._get_dispatch_stack_at(place) for place in range(_count_modes())]


def innermost_mode() -> Any:
    depth = _count_modes()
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

    try:
        place(wanted)
        return fn()
    finally:
        place(was_there)


def launches(func: Any) -> bool:
    """Whether what a mode was given may launch a kernel. A view or a higher-order op does not."""
    is_plain = isinstance(func, torch._ops.OpOverload) and not func.is_view
    return is_plain and not _NO_KERNEL.match(func._schema.name)


def catch_all_overloads() -> Set[str]:
    """Return the names of the overloads that have one kernel for every device."""
    return set(_C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd"))


def all_overloads() -> Set[str]:
    return set(_C._dispatch_get_all_op_names())


def overload(name: str) -> Any:
    """Return the overload that "namespace::op.overload" names."""
    namespace, packet, form = re.split(r"::|\.", name if "." in name else f"{name}.default")
    return getattr(getattr(getattr(torch.ops, namespace), packet), form)


def is_defined(name: str) -> bool:
    """Whether the overload has a schema. torch takes a kernel for one that has none yet."""
    qualified, _, form = name.partition(".")
    with contextlib.suppress(RuntimeError):
        return _C._get_schema(qualified, form) is not None
    return False


def has_own_kernel(name: str) -> bool:
    """Whether the overload may launch by itself. A view does not, nor an op made of other ops."""
    if _NO_KERNEL.match(name):
        return False
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    if has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA"):
        return False
    qualified, _, form = name.partition(".")
    aliases = [argument.alias_info for argument in _C._get_schema(qualified, form).arguments]
    return all(alias is None or alias.is_write for alias in aliases)


class SpareKey:
    """A dispatch key that torch keeps for tests. Autograd's threads inherit whether it is on."""

    _NAME = "TESTING_ONLY_GenericMode"

    def __init__(self) -> None:
        key = self._key = _C._dispatch_key_parse(self._NAME)
        # `torch.cond` and its kin dispatch in Python, and must be told to pass the key by.
        torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
        for op in list(torch._ops._higher_order_ops.values()):
            op.fallthrough(key)
        self.switch = functools.partial(_C._dispatch_tls_set_dispatch_key_included, key)
        self.is_on = functools.partial(_C._dispatch_tls_is_dispatch_key_included, key)
        self._libraries: Dict[str, Any] = {"_": torch.library.Library("_", "IMPL")}
        self._libraries["_"].fallback(torch.library.fallthrough_kernel, self._NAME)

    def is_usable(self) -> bool:
        """Whether ops can pass the key. torch takes every registration back as the program ends."""
        return bool(_C._dispatch_has_backend_fallback(self._key))

    def register(self, name: str, kernel: Callable[..., Any]) -> None:
        """Give an overload a kernel, which takes the call's dispatch keys and its arguments."""
        namespace, _, op = name.partition("::")
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        self._libraries[namespace].impl(op, kernel, self._NAME, with_keyset=True)

    def going_on(self, func: Any, keys: Any) -> Callable[..., Any]:
        """Return a function that redispatches a kernel's call. A profiler sees no second call."""
        return functools.partial(func._handle.redispatch_boxed, keys.remove(self._key))

    def call(self, on: bool, fn: Callable[[], T]) -> T:
        before = self.is_on()
        try:
            self.switch(on)
            return fn()
        finally:
            self.switch(before)


@functools.lru_cache(maxsize=None)
def spare_key() -> Optional[SpareKey]:
    """Return the key, or None if this torch cannot lend it or somebody else has it."""
    try:
        is_taken = _C._dispatch_has_backend_fallback(_C._dispatch_key_parse(SpareKey._NAME))
        return None if is_taken else SpareKey()
    except (AttributeError, RuntimeError, TypeError):  # Before torch 2.5.
        return None
