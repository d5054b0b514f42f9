"""Half precision on the CPU.

CUDA's half kernels work in float32 and round once. The CPU's are often missing, and some round at
every step. Running in float32 is then the closer answer. It is not the default, because comparing
with a Python number, `nextafter` and their kin depend on the dtype itself.
"""

import re
from typing import Any, Callable, Dict, List

import torch

from .. import _compat, _containers
from .._compat import HALVES
from .._op import Args, Kwargs

_ROUNDS_EVERY_STEP = re.compile(r"conv|upsample|grid_sampler|avg_pool|roi_align|col2im")


def run(
    name: str, fn: Callable[..., Any], args: Args, kwargs: Kwargs, untouched: Callable[[], bool]
) -> Any:
    if not _ROUNDS_EVERY_STEP.search(name):
        try:
            return fn(*args, **kwargs)
        except (RuntimeError, TypeError):
            if not (_halves(args, kwargs) or kwargs.get("dtype") in HALVES) or not untouched():
                raise
    return _in_float32(fn, args, kwargs)


def _halves(args: Args, kwargs: Kwargs) -> List[torch.Tensor]:
    return [tensor for tensor in _containers.tensors((args, kwargs)) if tensor.dtype in HALVES]


def _in_float32(fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    halves, asked = _halves(args, kwargs), kwargs.get("dtype")
    if not halves and asked not in HALVES:
        return fn(*args, **kwargs)
    narrow = asked if asked in HALVES else halves[0].dtype
    # A float32 input beside half ones is a parameter or a statistic: its gradient stays float32.
    inputs = _containers.tensors((args, kwargs))
    stay_wide = {t.shape for t in inputs if t.dtype == torch.float32} - {t.shape for t in halves}

    wides = [tensor.float() for tensor in halves]
    before = [_compat.version(wide) for wide in wides]
    args, kwargs = _containers.replaced((args, kwargs), dict(zip(map(id, halves), wides)))
    result = fn(*args, **(dict(kwargs, dtype=torch.float32) if asked in HALVES else kwargs))

    back: Dict[int, Any] = {id(tensor): tensor for tensor in inputs}
    for half, wide, version in zip(halves, wides, before):
        back[id(wide)] = half
        if half.shape != wide.shape:
            half.resize_(wide.shape)
        if _compat.version(wide) != version:
            half.copy_(wide)
        elif (version is None or half.dim() == 1) and half.layout == torch.strided:
            half.data.copy_(wide.data)  # No counter tells of running statistics.
    for tensor in _containers.tensors(result):
        keeps = tensor.dtype != torch.float32 or asked == torch.float32 or tensor.shape in stay_wide
        back.setdefault(id(tensor), tensor if keeps else tensor.to(narrow))
    return _containers.replaced(result, back)
