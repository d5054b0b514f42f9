"""One call of an op, and what its arguments tell us before it runs."""

import contextlib
import functools
import numbers
import re
from typing import (
    Any,
    Dict,
    Hashable,
    Iterable,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Tuple,
)

import torch

from .._compat.devices import is_accelerator, is_cudnn_enabled, with_index
from .._compat.modes import autocast_dtype
from .._compat.tensors import shape, without_subclasses
from . import containers
from .decisions import NO_DEVICE, Key
from .ops import Args, Kwargs, Op

_WORD = re.compile(r"[A-Za-z_-]{1,24}$")


class Call(NamedTuple):
    """An op with its arguments, and the key and devices that `describe` has worked out for it."""

    op: Op
    args: Args
    kwargs: Kwargs
    key: Key
    device: Optional[torch.device]  # The accelerator, or None if the call involves none.
    target: Optional[torch.device]  # Where the results belong.
    tensors: List[torch.Tensor]
    mixes_devices: bool  # In a way that torch rejects.

    def without_strings(self) -> "Call":
        """Return this call, with a key that takes no string argument for a mode."""
        settings = (*enumerate(self.args), *self.kwargs.items())
        strings = option_words(each for each in settings if isinstance(each[1], str))
        return self._replace(key=self.key._replace(options=self.key.options.difference(strings)))

    def sizes(self) -> Hashable:
        """Return what the key leaves out: the tensors' shapes, and each integer with its place."""
        integers: List[Hashable] = [
            (place, value)
            for _, inside in containers.walk((self.args, self.kwargs))
            for place, value in inside or ()
            if issubclass(type(value), (numbers.Integral, torch.Size))
        ]
        return (*[tuple(map(int, shape(tensor))) for tensor in self.tensors], *integers)


class Outcome(NamedTuple):
    """What a fallback gives for a call: its result, and what that cost."""

    result: Any
    route: str  # As the report calls it: "cpu", "gpu" or "relaunch".
    transfer_seconds: float = 0.0
    compute_seconds: float = 0.0
    bytes_moved: int = 0
    is_recorded: bool = False  # The ops or launches inside the call are in the report already.


def option_words(settings: Iterable[Tuple[Any, Any]]) -> Iterator[str]:
    """Yield a word for each flag, mode and dtype. Numbers are left out, since most are sizes."""
    for place, value in settings:
        is_mode = isinstance(value, str) and _WORD.match(value)
        if is_mode or isinstance(value, (bool, torch.dtype)):
            yield f"{place}={value}"


def _as_device(value: Any) -> Optional[torch.device]:
    """Return the device that an argument of `to`, `type` or a factory stands for, or None."""
    if isinstance(value, torch.Tensor):
        return value.device
    if isinstance(value, type):  # torch.cuda.FloatTensor and its kin.
        value = f"{value.__module__}.{value.__name__}"
    if isinstance(value, str) and value.startswith("torch."):
        value = "cuda" if ".cuda." in value else "cpu"
    try:
        return with_index(torch.device(value))
    except (TypeError, RuntimeError):
        return None


def _named_target(op: Op, args: Args, kwargs: Kwargs, has_tensors: bool) -> Optional[torch.device]:
    """Return the device that the call asks for, if it does."""
    if kwargs.get("device") is not None:
        return _as_device(kwargs["device"])
    if not op.is_builtin:
        return None
    if op.name in ("cpu", "cuda"):
        has_index = op.name == "cuda" and len(args) > 1
        return _as_device(args[1] if has_index else op.name)
    if op.facts.is_conversion and len(args) > 1 and not isinstance(args[1], int):
        return _as_device(args[1])
    named = next((arg for arg in args if isinstance(arg, torch.device)), None)
    if named is not None:
        return _as_device(named)
    if has_tensors:
        return None
    return torch.empty_strided((0,), (1,)).device  # The default device.


def convolution_words(op: Op, args: Args, kwargs: Kwargs) -> Iterator[str]:
    """Yield the settings that send a convolution to one kernel or another."""
    if "convolution" in op.name:
        dilation_at = 6 if op.qualified == "aten::convolution_backward" else 5
        groups_at = dilation_at + 3
    else:
        dilation_at = 7 if "transpose" in op.name else 5
        groups_at = 6
    dilation = args[dilation_at] if dilation_at < len(args) else kwargs.get("dilation", 1)
    groups = args[groups_at] if groups_at < len(args) else kwargs.get("groups", 1)
    steps = dilation if isinstance(dilation, (tuple, list)) else (dilation,)
    yield "dilated" if any(step != 1 for step in steps) else "undilated"
    yield "ungrouped" if groups == 1 else "grouped"
    yield "cudnn" if torch.backends.cudnn.enabled else "no-cudnn"


@functools.lru_cache(maxsize=None)
def _dtype_name(dtype: object) -> str:
    return str(dtype)[len("torch.") :]


_AS_THEY_ARE = frozenset([bool, int, str, type(None), torch.dtype, torch.Size])
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MOST_REMEMBERED = 2000
_remembered: Dict[Hashable, Tuple[Key, Optional[torch.device], Optional[torch.device], bool]] = {}


def _signature(op: Op, args: Args) -> Optional[Hashable]:
    """Return all that `_describe` reads of plain arguments, or None if they are not plain."""
    found: List[Any] = [op.qualified, op.name, op.variant, autocast_dtype(), is_cudnn_enabled()]
    for value in args:
        kind = type(value)
        if kind in _PLAIN_TENSORS and value.layout is torch.strided:
            found.append((value.device, value.dtype, value.is_contiguous(), not value.dim()))
        elif kind in _AS_THEY_ARE:
            found += (kind, value)
        elif kind in (list, tuple) and _AS_THEY_ARE.issuperset(map(type, value)):
            found += (tuple, *value, kind)
        elif kind is float:
            found.append(kind)
        else:
            return None
    return tuple(found)


def describe(op: Op, args: Args, kwargs: Kwargs) -> Call:
    """Work out a call's key and devices.

    A decided op pays for this at each call, so calls of one form share most of the work.
    """
    signature = None
    if not (kwargs or op.cpu_substitute or op.runs_users_code or op.facts.is_conversion):
        signature = _signature(op, args)
    if signature in _remembered:
        with contextlib.suppress(KeyError):  # Another thread has just made room.
            key, device, target, mixes = _remembered[signature]
            tensors = list({id(arg): arg for arg in args if type(arg) in _PLAIN_TENSORS}.values())
            return Call(op, args, kwargs, key, device, target, tensors, mixes)
    with without_subclasses():
        call = _describe(op, args, kwargs, containers.tensors((args, kwargs) if kwargs else args))
    if signature is not None and call.tensors and call.device is not None:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[signature] = (call.key, call.device, call.target, call.mixes_devices)
    return call


def _words(op: Op, args: Args, kwargs: Kwargs, on_gpu: List[torch.Tensor]) -> Iterator[str]:
    """Yield the settings of a call that pick its kernel, beside its first tensor's dtype."""
    yield from option_words((*enumerate(args), *kwargs.items()))
    forward = op.forward or op  # A backward step is given its forward op's arguments.
    if forward.is_builtin and forward.facts.is_convolution:
        yield from convolution_words(forward, args, kwargs)
    for tensor in on_gpu:
        if tensor.dtype != on_gpu[0].dtype:
            yield f"with-{_dtype_name(tensor.dtype)}"
    if op.is_builtin and on_gpu:
        is_contiguous = all([t.layout == torch.strided and t.is_contiguous() for t in on_gpu])
        yield "contiguous" if is_contiguous else "strided"
    narrow = autocast_dtype()
    if narrow is not None:
        yield f"autocast-{_dtype_name(narrow)}"


def _describe(op: Op, args: Args, kwargs: Kwargs, tensors: List[torch.Tensor]) -> Call:
    """Work out the call from all of its tensors, with nothing remembered."""
    on_gpu = [tensor for tensor in tensors if is_accelerator(tensor.device)]
    target = _named_target(op, args, kwargs, bool(tensors))
    device = None
    if on_gpu:
        device, dtype = on_gpu[0].device, on_gpu[0].dtype
    else:
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        if target is not None and is_accelerator(target):
            device = target

    words = set(_words(op, args, kwargs, on_gpu))
    strays = [tensor for tensor in tensors if tensor.device != device and tensor.dim()]
    mixes_devices = False
    if strays and device is not None:
        words.add("two-devices")
        are_indices = not any(t.dtype == dtype or t.is_floating_point() for t in strays)
        mixes_devices = not op.takes_two_devices and not are_indices
    key = Key(
        op.qualified, str(device or NO_DEVICE), _dtype_name(dtype), frozenset(words), op.variant
    )
    return Call(op, args, kwargs, key, device, target or device, tensors, mixes_devices)
