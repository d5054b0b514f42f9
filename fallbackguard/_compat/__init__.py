"""Every difference between torch versions, found by feature."""

import contextlib
import functools
import operator
import re
import sys
from typing import Any, ContextManager, Dict, Iterator, List, Optional, Tuple

import torch

CPU = torch.device("cpu")
HALVES = tuple(getattr(torch, name) for name in ("float16", "bfloat16") if hasattr(torch, name))

# From torch 2.0 a dispatch mode can watch a backward pass.
has_modes = hasattr(torch.autograd, "set_multithreading_enabled")

# torch's C functions, never patched.
functions = torch._C._VariableFunctions

# With no device to simulate, `testing.device()` lets the CPU play the accelerator.
cpu_is_accelerator = False


def is_accelerator(device: torch.device) -> bool:
    kind = device.type
    return cpu_is_accelerator if kind == "cpu" else kind != "meta"


def cuda_started() -> bool:
    return torch.cuda._initialized and not _in_bad_fork()


def _in_bad_fork() -> bool:
    check = getattr(torch.cuda, "_is_in_bad_fork", None)
    return bool(check and check())


def with_index(device: torch.device) -> torch.device:
    if device.index is not None or device.type == "cpu":
        return device
    return torch.device(device.type, torch.cuda.current_device() if device.type == "cuda" else 0)


@functools.lru_cache(maxsize=None)
def is_discrete_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.get_device_properties(device).is_integrated


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory."""
    return (getattr(tensor, "untyped_storage", None) or tensor.storage)()._cdata


def version(tensor: torch.Tensor) -> Optional[int]:
    try:
        return tensor._version
    except RuntimeError:  # An inference tensor.
        return None


def _false(*args: Any) -> bool:
    return False


_is_functorch = getattr(
    getattr(torch._C, "_functorch", None), "is_functorch_wrapped_tensor", _false
)
_NO_HANDLER = getattr(torch._C, "_disabled_torch_function_impl", None)


_OTHER_KINDS = [name for name in ("is_quantized", "is_nested") if hasattr(torch.Tensor, name)]
_kind_of = operator.attrgetter("layout", "is_sparse", *_OTHER_KINDS)
_PLAIN_KIND = (torch.strided, False) + (False,) * len(_OTHER_KINDS)


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a strided window on a storage that we can copy."""
    if _kind_of(tensor) != _PLAIN_KIND or _is_functorch(tensor):
        return False
    return type(tensor) is torch.Tensor or not hasattr(tensor, "__tensor_flatten__")


def is_subclass(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class takes part in ops, and so must survive a copy."""
    kind = type(tensor)
    return kind is not torch.Tensor and getattr(kind, "__torch_function__", None) is not _NO_HANDLER


_DISABLE_SUBCLASSES = getattr(
    torch._C,
    "DisableTorchFunctionSubclass",
    getattr(torch._C, "DisableTorchFunction", contextlib.ExitStack),
)


def is_ordinary_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not is_subclass(value)


def without_subclasses() -> ContextManager[Any]:
    return _DISABLE_SUBCLASSES()


_HAS_LAZY_SIGNS = hasattr(torch.Tensor, "is_neg")


def lazy_signs(tensor: torch.Tensor) -> Tuple[bool, bool]:
    """Whether a conjugation and a negation are still to be applied to the tensor's memory."""
    return (tensor.is_conj(), tensor.is_neg()) if _HAS_LAZY_SIGNS else (False, False)


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Whether torch's kernels would answer this 4-D tensor in channels-last."""
    if not hasattr(torch.Tensor, "as_subclass") or not tensor.stride(1):  # They began to in 1.6.
        return False
    least = 0
    for dim in (1, 3, 2, 0):
        if not tensor.size(dim) or tensor.stride(dim) < least:
            return False
        if dim == 0 and least == tensor.stride(1):
            return False
        least = tensor.stride(dim) * tensor.size(dim)
    return True


def is_symbolic() -> bool:
    """Whether tensors are placeholders now, as under torch.compile and torch.export."""
    keys = getattr(torch._C, "_TorchDispatchModeKey", None)
    if keys is not None:
        return torch._C._get_dispatch_mode(keys.FAKE) is not None
    depth = getattr(torch._C, "_len_torch_dispatch_stack", int)()
    modes = (torch._C._get_dispatch_stack_at(place) for place in range(depth))
    return any(type(mode).__name__ == "FakeTensorMode" for mode in modes)


def is_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and getattr(torch.cuda, "is_current_stream_capturing", _false)()


def is_transformed() -> bool:
    """Whether vmap, torch.func or forward-mode AD is at work."""
    forward_ad = sys.modules.get("torch.autograd.forward_ad")
    return (
        getattr(forward_ad, "_current_level", -1) >= 0
        or getattr(torch._C, "_are_functorch_transforms_active", _false)()
    )


def saves_through_hooks() -> bool:
    """Whether something, such as checkpointing, counts the tensors that autograd saves."""
    top = getattr(getattr(torch._C, "_autograd", None), "_top_saved_tensors_default_hooks", None)
    return top is not None and torch.is_grad_enabled() and top(True) is not None


def unseen_by_hooks() -> ContextManager[Any]:
    if not saves_through_hooks():
        return contextlib.ExitStack()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def autocast_dtype() -> Optional[torch.dtype]:
    if not getattr(torch, "is_autocast_enabled", _false)():
        return None
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype("cuda")
    return getattr(torch, "get_autocast_gpu_dtype", lambda: torch.float16)()


@functools.lru_cache(maxsize=None)
def schemas(qualified: str) -> List[str]:
    try:
        return [str(schema) for schema in torch._C._jit_get_schemas_for_operator(qualified)]
    except RuntimeError:
        return []


@functools.lru_cache(maxsize=None)
def has_autocast_rule(qualified: str) -> bool:
    overloads = [schema.partition("(")[0] for schema in schemas(qualified)]
    if not hasattr(torch._C, "_dispatch_dump"):
        return False
    dumps = "\n".join(torch._C._dispatch_dump(overload) for overload in overloads)
    return "\nAutocastCUDA:" in dumps or "\nAutocast:" in dumps


def script_builtins() -> Dict[int, str]:
    """TorchScript's table from a function's id to its op."""
    return getattr(torch.jit, "_builtins", torch.jit)._get_builtin_table()


def script_classes() -> List[type]:
    """The classes whose instances run scripted code. Before 1.4 we leave them alone."""
    if not hasattr(torch._C, "ScriptFunction"):
        return []
    return [torch._C.ScriptFunction, torch._C.ScriptMethod]


def script_owner(method: Any) -> Any:
    if hasattr(method, "owner"):
        return method.owner
    frame: Any = sys._getframe()
    while frame is not None:  # Old torch does not say, but the module is among our callers.
        module = frame.f_locals.get("self")
        if isinstance(module, torch.jit.ScriptModule):
            module = vars(module).get("_actual_script_module", module)
            if vars(module).get(method.name) is method:
                return module._c
        frame = frame.f_back
    return None


def script_attribute(owner: Any, name: str) -> Any:
    value = owner.getattr(name)
    return value._c if isinstance(value, torch.jit.ScriptModule) else value


@contextlib.contextmanager
def one_backward_thread() -> Iterator[None]:
    """Run a backward pass on the calling thread, unless several GPUs could share the work.

    It saves handing each op to autograd's thread, and the CUDA error flag is the thread's own.
    """
    alone = not (cuda_started() and torch.cuda.device_count() > 1)
    with torch.autograd.set_multithreading_enabled(False) if alone else contextlib.ExitStack():
        yield


def tensor_base() -> Any:
    return getattr(torch._C, "TensorBase", None) or torch._C._TensorBase


def op_classes() -> List[type]:
    """The classes of `torch.ops.x.y`. Before 1.11 there are none: they are plain builtins."""
    names = ("OpOverloadPacket", "OpOverload")
    return [getattr(torch._ops, name) for name in names if hasattr(torch._ops, name)]


def qualified_name(op: Any) -> str:
    return vars(op).get("_qualified_op_name") or op._schema.name


def shape(tensor: torch.Tensor) -> Any:
    return (tensor.size(0),) if getattr(tensor, "is_nested", False) else tensor.shape


def outside_inference_mode() -> ContextManager[Any]:
    return torch.inference_mode(False) if hasattr(torch, "inference_mode") else torch.no_grad()


def without_autocast() -> ContextManager[Any]:
    if hasattr(torch, "autocast"):
        return torch.autocast("cuda", enabled=False)
    return torch.cuda.amp.autocast(enabled=False)


def is_control_flow(error: BaseException) -> bool:
    """Checkpointing raises from inside an op to stop a recomputation early."""
    return type(error).__name__ == "_StopRecomputationError"


# torch.compile replaces this function's result as it traces, so it is bound as it is.
is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", _false)

can_simulate_a_device = hasattr(
    getattr(getattr(torch, "library", None), "Library", None), "fallback"
)


def _detached_is_frozen() -> bool:
    try:
        functions.empty(1, device=CPU).detach().resize_(2)
    except RuntimeError:
        return True
    return False


_DETACHED_IS_FROZEN = _detached_is_frozen()


def standalone(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a tensor that is no view and has no history.

    Old torch forbids `resize_` or `squeeze_` on the result of `detach`.
    """
    detached = tensor.detach()
    return detached.new_empty(0).set_(detached) if _DETACHED_IS_FROZEN else detached


@functools.lru_cache(maxsize=None)
def resize_to_one_takes_the_first() -> bool:
    """Old torch resizes a row to one pixel by taking its first, not its middle."""
    row = functions.tensor([[[[0.0, 1.0]]]], device=CPU)
    return _upsample(row, (1, 1), False).item() == 0


_upsample = torch._C._nn.upsample_bilinear2d


def architectures() -> List[str]:
    """What torch's own kernels were compiled for."""
    if hasattr(torch._C, "_cuda_getArchFlags"):
        return re.findall(r"(?:sm|compute)_\d+", torch._C._cuda_getArchFlags() or "")
    return re.findall(r"code=((?:sm|compute)_\d+)", torch.__config__.show())


@functools.lru_cache(maxsize=None)
def _mode_class() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class EachOp(TorchDispatchMode):
        supports_higher_order_operators = True
        handle: Any

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Skipping costs time on each op, and imports torch._dynamo.

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.handle(func, args, kwargs or {})

    return EachOp


def dispatch_mode(handle: Any) -> ContextManager[Any]:
    """A mode that gives each op, below autograd, to `handle(func, args, kwargs)`."""
    mode = _mode_class()()
    mode.handle = handle
    return mode
