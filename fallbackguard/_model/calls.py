"""One call of an op, and what its arguments tell us before it runs."""

import contextlib
import functools
import re
from typing import (
    Any,
    Dict,
    FrozenSet,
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
from .._compat.tensors import without_subclasses
from . import containers
from .ops import CONVERSIONS, Args, Kwargs, Op

_WORD = re.compile(r"[A-Za-z_-]{1,24}$")
_CONVOLUTION = re.compile(r"aten::_?conv(_transpose)?([123]d|olution)")


class Key(NamedTuple):
    """What picks a kernel. Sizes are left out, so that inputs of every size share a decision."""

    op: str  # With its namespace: "torch_cluster::radius".
    device: str
    dtype: str
    options: FrozenSet[str]
    variant: Hashable = None


class Call(NamedTuple):
    op: Op
    args: Args
    kwargs: Kwargs
    key: Key
    device: Optional[torch.device]  # The accelerator, or None if the call involves none.
    target: Optional[torch.device]  # Where the results belong.
    tensors: List[torch.Tensor]
    mixes_devices: bool  # In a way that torch rejects.


def option_words(settings: Iterable[Tuple[Any, Any]]) -> Iterator[str]:
    """Flags, modes and dtypes. Numbers are left out, since most are sizes."""
    for place, value in settings:
        if isinstance(value, (bool, torch.dtype)) or isinstance(value, str) and _WORD.match(value):
            yield f"{place}={value}"


def _as_device(value: Any) -> Optional[torch.device]:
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
    """The device that the call asks for, if it does."""
    if kwargs.get("device") is not None:
        return _as_device(kwargs["device"])
    if not op.is_torchs:
        return None
    if op.name in ("cpu", "cuda"):
        return _as_device(args[1] if op.name == "cuda" and len(args) > 1 else op.name)
    if op.name in CONVERSIONS and len(args) > 1 and not isinstance(args[1], int):
        return _as_device(args[1])
    named = next((arg for arg in args if isinstance(arg, torch.device)), None)
    if named is not None:
        return _as_device(named)
    return None if has_tensors else torch.empty_strided((0,), (1,)).device


def _convolution_words(op: Op, args: Args, kwargs: Kwargs) -> Iterator[str]:
    """The settings that send a convolution to one kernel or another."""
    if "convolution" in op.name:
        at = 6 if op.qualified == "aten::convolution_backward" else 5
        places = {"dilation": at, "groups": at + 3}
    elif "transpose" in op.name:
        places = {"dilation": 7, "groups": 6}
    else:
        places = {"dilation": 5, "groups": 6}
    dilation, groups = (args[i] if i < len(args) else kwargs.get(n, 1) for n, i in places.items())
    steps = dilation if isinstance(dilation, (tuple, list)) else (dilation,)
    yield "dilated" if any(step != 1 for step in steps) else "undilated"
    yield "ungrouped" if groups == 1 else "grouped"
    yield "cudnn" if torch.backends.cudnn.enabled else "no-cudnn"


@functools.lru_cache(maxsize=None)
def _dtype_name(dtype: Any) -> str:
    return str(dtype)[len("torch.") :]


_AS_THEY_ARE = frozenset([bool, int, str, type(None), torch.dtype, torch.Size])
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MOST_REMEMBERED = 2000
_remembered: Dict[Hashable, Tuple[Any, ...]] = {}


def _signature(op: Op, args: Args) -> Optional[Hashable]:
    """All that `_describe` reads of plain arguments, or None if they are not plain."""
    found: List[Any] = [op.qualified, op.name, autocast_dtype(), is_cudnn_enabled()]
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
    """A decided op pays for this at each call, so calls of one form share most of the work."""
    is_fixed = not kwargs and op.twin is None and not op.is_users and op.name not in CONVERSIONS
    signature = _signature(op, args) if is_fixed else None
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


def _describe(op: Op, args: Args, kwargs: Kwargs, tensors: List[torch.Tensor]) -> Call:
    devices = [tensor.device for tensor in tensors]
    accelerators = set(filter(is_accelerator, set(devices)))
    ours = [tensor for tensor, where in zip(tensors, devices) if where in accelerators]
    target = _named_target(op, args, kwargs, bool(tensors))
    device = ours[0].device if ours else None
    if device is None and target is not None and is_accelerator(target):
        device = target

    words = {*op.words, *option_words((*enumerate(args), *kwargs.items()))}
    if _CONVOLUTION.match(op.qualified):
        words.update(_convolution_words(op, args, kwargs))
    dtype = ours[0].dtype if ours else kwargs.get("dtype") or torch.get_default_dtype()
    words.update([f"with-{_dtype_name(other)}" for other in {t.dtype for t in ours} - {dtype}])
    if op.is_torchs and ours:
        contiguous = all([t.layout == torch.strided and t.is_contiguous() for t in ours])
        words.add("contiguous" if contiguous else "strided")
    narrow = autocast_dtype()
    if narrow:
        words.add(f"autocast-{_dtype_name(narrow)}")

    strays = [tensor for tensor, where in zip(tensors, devices) if where != device and tensor.dim()]
    mixes = False
    if strays and device is not None:
        words.add("two-devices")
        indices = not any(t.dtype == dtype or t.is_floating_point() for t in strays)
        mixes = not op.takes_two_devices and not indices
    return Call(
        op=op,
        args=args,
        kwargs=kwargs,
        key=Key(
            op=op.qualified,
            device=str(device or "the GPU"),
            dtype=_dtype_name(dtype),
            options=frozenset(words),
            variant=op.variant,
        ),
        device=device,
        target=target or device,
        tensors=tensors,
        mixes_devices=mixes,
    )
