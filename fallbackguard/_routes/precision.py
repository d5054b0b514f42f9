"""Half precision on the CPU.

CUDA's half kernels work in float32 and round once. The CPU's are often missing, and some round at
every step. Running in float32 is then the closer answer. It is not the default, because comparing
with a Python number, `nextafter` and their kin depend on the dtype itself.
"""

import functools
import re
from typing import Any, Callable, Dict, List

import torch

from .._compat.tensors import HALVES, version
from .._cuda import copies
from .._model import containers
from .._model.ops import Args, Kwargs, Op

_ROUNDS_EVERY_STEP = re.compile(
    r"conv|upsample|grid_sampler|pool|roi_align|col2im|embedding|(?<!rms_)norm(?!al)|softmax|glu"
    r"|lstm|gru|rnn|attention|segment_reduce|cum(sum|prod)|sumexp|put|index_(add|reduce)|_index"
    r"|scatter_(add|reduce)|loss|entropy|kl_div|mm_?$|mv_?$|matmul|linear|dot|dist|cosine|trapez"
    r"|trapz|prod$|lerp|addr|cross|kron|inner|cov$|corrcoef|matrix_|_backward"
)
# After their result, these return statistics, which CUDA keeps in float32.
_WITH_STATISTICS = re.compile(r"native_(batch|layer)_norm(_legit.*)?$|_batch_norm_with_update")
_WIDER = dict.fromkeys(HALVES, torch.float32)
if hasattr(torch, "chalf"):
    _WIDER[torch.chalf] = torch.complex64


def run(
    op: Op, args: Args, kwargs: Kwargs, device: torch.device, untouched: Callable[[], bool]
) -> Any:
    """`untouched()` says whether a failed first try left the arguments as they were."""
    if op.is_users or op.twin or not _prefers_float32(op.name):
        try:
            return op.on_cpu(*args, **kwargs)
        except (RuntimeError, TypeError):
            if not (_halves(args, kwargs) or kwargs.get("dtype") in HALVES) or not untouched():
                raise
    return _in_float32(op, args, kwargs, device)


@functools.lru_cache(maxsize=None)
def _prefers_float32(name: str) -> bool:
    return bool(_ROUNDS_EVERY_STEP.search(name))


def _halves(args: Args, kwargs: Kwargs) -> List[torch.Tensor]:
    return [tensor for tensor in containers.tensors((args, kwargs)) if tensor.dtype in _WIDER]


def _in_float32(op: Op, args: Args, kwargs: Kwargs, device: torch.device) -> Any:
    name, fn = op.name, op.on_cpu
    halves = _halves(args, kwargs)
    asked = next((v for v in (*args, *kwargs.values()) if isinstance(v, torch.dtype)), None)
    if not halves and asked not in HALVES:
        return fn(*args, **kwargs)
    real = asked if asked in HALVES else next((t.dtype for t in halves if t.dtype in HALVES), None)
    narrower = {wide: half for half, wide in _WIDER.items() if half not in HALVES}
    narrower[torch.float32] = real or torch.float16
    # A float32 input beside half ones is a parameter or a statistic: its gradient stays float32.
    inputs = containers.tensors((args, kwargs))
    stay_wide = {t.shape for t in inputs if t.dtype == torch.float32} - {t.shape for t in halves}

    wides = [tensor.to(_WIDER[tensor.dtype]) for tensor in halves]
    before = [version(wide) for wide in wides]
    args, kwargs = containers.replaced((args, kwargs), dict(zip(map(id, halves), wides)))
    if asked in HALVES:
        args = tuple(torch.float32 if value is asked else value for value in args)
        kwargs = {key: torch.float32 if value is asked else value for key, value in kwargs.items()}
    result = fn(*args, **kwargs)

    back: Dict[int, Any] = {id(tensor): tensor for tensor in inputs}
    for half, wide, count in zip(halves, wides, before):
        back[id(wide)] = half
        if half.shape != wide.shape:
            copies.take_layout(half, wide)
        if version(wide) != count:
            half.copy_(wide)
        elif op.may_write(kwargs) and copies.contents(wide) != copies.contents(half.to(wide.dtype)):
            half.data.copy_(wide.data)  # Not every write is counted: running statistics are not.
    # Given both dtypes, a normalisation answers in its input's, and other ops in the wider.
    mixed = any(tensor.dtype == torch.float32 and tensor.dim() for tensor in inputs)
    promoted = mixed and not ("norm" in name and inputs[0].dtype in HALVES)
    for place, tensor in enumerate(containers.tensors(result)):
        is_statistic = place and _WITH_STATISTICS.search(name) and device.type == "cuda"
        is_parameters = place and tensor.shape in stay_wide
        keeps = is_statistic or is_parameters or promoted or asked not in (None, *HALVES)
        back.setdefault(
            id(tensor), tensor if keeps else tensor.to(narrower.get(tensor.dtype, tensor.dtype))
        )
    return containers.replaced(result, back)
