"""Half precision on the CPU.

CUDA's half kernels work in float32 and round once. The CPU's are often missing, and some round at
every step. Running in float32 is then the closer answer. Float32 is not the default, because
comparing with a Python number, `nextafter` and their kin depend on the dtype itself.
"""

from typing import Any, Callable, Dict, List, Optional

import torch

from .._compat.tensors import HALVES, version
from .._core import containers
from .._core.ops import Args, Function, Kwargs, Op
from .._errors import CannotFallBack
from . import copies

_WIDER = dict.fromkeys(HALVES, torch.float32)
if hasattr(torch, "chalf"):
    _WIDER[torch.chalf] = torch.complex64


def run(
    op: Op,
    fn: Function,
    args: Args,
    kwargs: Kwargs,
    device: torch.device,
    untouched: Callable[[], bool],
) -> Any:
    """Call `fn`, the op's CPU function, in the precision that comes closest to the device's.

    `untouched()` says whether a failed first try left the arguments as they were.
    """
    if op.runs_users_code or op.cpu_substitute is not None or not op.facts.rounds_every_step:
        try:
            return fn(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            has_halves = _halves(args, kwargs) or kwargs.get("dtype") in HALVES
            if isinstance(error, CannotFallBack) or not has_halves or not untouched():
                raise
    return _in_float32(op, fn, args, kwargs, device)


def _halves(args: Args, kwargs: Kwargs) -> List[torch.Tensor]:
    return [tensor for tensor in containers.tensors((args, kwargs)) if tensor.dtype in _WIDER]


def _in_float32(op: Op, fn: Function, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
    """Call `fn` on float32 copies of the half tensors, and round what it gives and writes."""
    halves = _halves(args, kwargs)
    asked = next((v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype)), None)
    if not halves and asked not in HALVES:
        return fn(*args, **kwargs)
    inputs = containers.tensors((args, kwargs))
    wides = [tensor.to(_WIDER[tensor.dtype]) for tensor in halves]
    versions = [version(wide) for wide in wides]
    args, kwargs = containers.replaced((args, kwargs), dict(zip(map(id, halves), wides)))
    if asked in HALVES:
        args = tuple(torch.float32 if value is asked else value for value in args)
        kwargs = {key: torch.float32 if value is asked else value for key, value in kwargs.items()}
    result = fn(*args, **kwargs)

    back: Dict[int, Any] = {id(tensor): tensor for tensor in inputs}
    for half, wide, before in zip(halves, wides, versions):
        back[id(wide)] = half
        if half.shape != wide.shape:
            copies.take_layout(half, wide)
        if version(wide) != before:
            half.copy_(wide)
        elif op.may_write(kwargs) and copies.contents(wide) != copies.contents(half.to(wide.dtype)):
            half.data.copy_(wide.data)  # Not every write is counted: running statistics are not.
    narrower = _narrower(asked, halves)
    for place, tensor in enumerate(containers.tensors(result)):
        if id(tensor) not in back and not _stays_wide(op, place, tensor, inputs, asked, device):
            back[id(tensor)] = tensor.to(narrower.get(tensor.dtype, tensor.dtype))
    return containers.replaced(result, back)


def _narrower(
    asked: Optional[torch.dtype], halves: List[torch.Tensor]
) -> Dict[torch.dtype, torch.dtype]:
    """Map each wide dtype to the half one that a result is rounded to."""
    narrower = {wide: half for half, wide in _WIDER.items() if half not in HALVES}
    candidates = [asked, *[tensor.dtype for tensor in halves], torch.float16]
    narrower[torch.float32] = next(dtype for dtype in candidates if dtype and dtype in HALVES)
    return narrower


def _stays_wide(
    op: Op,
    place: int,
    result: torch.Tensor,
    inputs: List[torch.Tensor],
    asked: Optional[torch.dtype],
    device: torch.device,
) -> bool:
    """Return whether the device, too, would give this one of the op's results in float32."""
    if asked is not None and asked not in HALVES:
        return True
    wide = [tensor for tensor in inputs if tensor.dtype == torch.float32]
    # Given both dtypes, a normalisation answers in its input's, and other ops in the wider.
    if any(tensor.dim() for tensor in wide):
        if "norm" not in op.name or inputs[0].dtype not in HALVES:
            return True
    if place == 0:
        return False
    if op.facts.returns_statistics and device.type == "cuda":
        return True
    # A float32 input beside half ones is a parameter or a statistic: its gradient stays float32.
    half_shapes = {tensor.shape for tensor in inputs if tensor.dtype in _WIDER}
    return result.shape in {tensor.shape for tensor in wide} - half_shapes
