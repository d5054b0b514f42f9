"""What in a call's arguments decides which kernel a Nano would launch, and in how large a block.

The table's rows and a program's calls are described by the same functions, whatever torch they run
on. Each function takes its op's own arguments.
"""

from typing import Any, Callable, Dict, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from ..._compat.modes import autocast_dtype
from ..._core import containers
from ..._core.ops import Args, Kwargs

_DTYPES = {torch.float64: "float64", torch.float32: "float32"}  # A Nano's only other is float16.


class CallKind(NamedTuple):
    """A kind of call, by the table's first three columns."""

    op: str
    variant: str
    dtype: str


def _one_of(special: Sequence[int], numbers: Any, dims: int) -> str:
    """Name the number that a size or stride has on both axes, if torch has a kernel for it."""
    sides = [numbers] if isinstance(numbers, int) else list(numbers)
    sides = [1, sides[0]] if dims == 1 else sides  # A row is convolved as an image of height 1.
    return str(sides[0]) if len(set(sides)) == 1 and sides[0] in special else "other"


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: object = None,
    stride: Any = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: int = 1,
) -> str:
    dims = weight.dim() - 2
    if groups == 1 or weight.shape[1] != 1:
        return ""
    if dims == 3:
        return "depthwise"
    if not input.requires_grad:
        return "depthwise with no gradient for its input"
    size = _one_of((1, 3), weight.shape[2:], dims)
    return f"depthwise size={size} stride={_one_of((1, 2), stride, dims)}"


def _softmax(input: Tensor, dim: int, *rest: object, **more: object) -> str:
    is_strided = any(size > 1 for size in input.shape[dim:][1:])
    return "across rows" if is_strided else ""


def _batch_norm(
    input: Tensor,
    weight: object,
    bias: object,
    running_mean: object,
    running_var: object,
    training: bool,
    *rest: object,
    **more: object,
) -> str:
    return "training channels-last" if training and input.stride(1) == 1 else ""


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: object,
    target_lengths: Any,
    *rest: object,
    **more: object,
) -> str:
    """Say which blocks are too full: the forward pass's, and one of two in the backward pass."""
    lengths = torch.as_tensor(target_lengths, device="cpu").reshape(-1).tolist()
    frames, batch, classes = log_probs.shape[0], len(lengths), log_probs.shape[-1]
    labels = int(max(lengths, default=0))
    # The largest block that torch launches, and the largest that fits in each pass.
    is_double = log_probs.dtype is torch.float64
    most, forward, backward = (896, 512, 640) if is_double else (1024, 640, 768)

    def threads(work: int) -> int:
        """Count a block's threads: a row for each sequence that fits, halved down to `work`."""
        row = most
        while row // 2 >= max(work, 1):
            row //= 2
        return row * min(most // row, batch)

    full = ["states"] if threads(2 * labels + 1) > forward else []
    if 2 * frames + 24 * batch // 10 + 2 * classes // 10 > 450:  # torch's own test for a long one.
        full += ["labels"] if threads(labels) > backward else []
    else:
        full += ["frames"] if threads(frames) > backward else []
    return "many " + " and ".join(full) if full else ""


def _power(p: float) -> str:
    if p in (0, 1, 2, float("inf")):
        return f"p={p:g}"
    return "p<2" if p < 2 else "p>2"


def _pdist(input: Tensor, p: float = 2) -> str:
    return _power(p)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: object = None) -> str:
    return _power(p)


def _multinomial(input: Tensor, num_samples: int, *rest: object, **more: object) -> str:
    return "one sample" if num_samples == 1 else ""


_VARIANTS: Dict[str, Callable[..., str]] = {
    "conv1d": _convolution,
    "conv2d": _convolution,
    "conv3d": _convolution,
    "softmax": _softmax,
    "batch_norm": _batch_norm,
    "ctc_loss": _ctc_loss,
    "pdist": _pdist,
    "cdist": _cdist,
    "multinomial": _multinomial,
}
# The ops that a traced model calls in place of `conv2d` and its kin. Their arguments begin (input,
# weight, bias, stride, padding, dilation, transposed, output_padding, groups).
ANY_CONVOLUTION = ("_convolution", "convolution")


def kind_of(op: str, args: Args, kwargs: Kwargs) -> Optional[CallKind]:
    """Return the kind of a call, or None if it has no floating-point values or is malformed."""
    floating = [each for each in containers.tensors((args, kwargs)) if each.is_floating_point()]
    if not floating or not floating[0].numel() or floating[0].device.type == "meta":
        return None
    try:
        if op in ANY_CONVOLUTION:
            op = f"conv{'_transpose' if args[6] else ''}{args[1].dim() - 2}d"
            args, kwargs = (*args[:6], args[8]), {}
        variant = _VARIANTS[op](*args, **kwargs) if op in _VARIANTS else ""
    except (AttributeError, IndexError, TypeError):  # The op itself will say what is wrong.
        return None
    dtype = kwargs.get("dtype") or floating[0].dtype
    if op.startswith("conv") and dtype is torch.float32:
        dtype = autocast_dtype() or dtype
    return CallKind(op, variant, _DTYPES.get(dtype, "float16"))
