"""Stand-ins for layer norm. torch's own decomposition of its backward takes twice the kernels."""

import functools
from typing import Any, List, Optional

import torch
from torch import Tensor

from .._compat.tensors import is_subclass
from .registry import STAND_INS, Plan
from .windows import widened


def _is_ordinary(input: Tensor, shape: Any) -> bool:
    fits = 0 < len(shape) <= input.dim() and list(input.shape[-len(shape) :]) == list(shape)
    return fits and input.numel() > 0 and input.is_floating_point() and not is_subclass(input)


@STAND_INS.of("aten::layer_norm")
def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Optional[Tensor] = None,
    bias: Optional[Tensor] = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> List[Plan]:
    def run() -> Tensor:
        rows = widened(input).flatten(-len(normalized_shape))
        rows = rows - rows.mean(-1, keepdim=True)
        out = (rows * ((rows * rows).mean(-1, keepdim=True) + eps).rsqrt()).reshape(input.shape)
        out = out if weight is None else out * widened(weight)
        return (out if bias is None else out + widened(bias)).to(input.dtype).contiguous()

    fit = all(list(p.shape) == list(normalized_shape) for p in (weight, bias) if p is not None)
    return [run] if fit and _is_ordinary(input, normalized_shape) else []


@STAND_INS.of("aten::native_layer_norm_backward")
def backward(gradient: Tensor, input: Tensor, *saved: Any) -> List[Plan]:
    shape, mean, scale, weight, bias, wanted = saved
    inner = list(range(input.dim() - len(shape), input.dim()))
    outer = list(range(input.dim() - len(shape)))

    def run(keeps_one_kernel: bool) -> Any:
        """The kernel for the input's gradient is a small one, and is seldom the one refused."""
        given, normal = widened(gradient), (input - mean).mul_(scale)
        product = given * normal
        found: List[Any] = [None] * 3
        if wanted[0] and keeps_one_kernel:
            native = torch.ops.aten.native_layer_norm_backward.default._op
            found[0] = native(gradient, input, *saved[:-1], [True, False, False])[0]
        elif wanted[0]:
            weighted = given if weight is None else given * weight
            tilt = (weighted * normal).mean(inner, keepdim=True)
            rest = (weighted - weighted.mean(inner, keepdim=True)).addcmul_(normal, tilt, value=-1)
            found[0] = rest.mul_(scale).to(input.dtype).contiguous()
        for place, terms, parameter in ((1, product, weight), (2, given, bias)):
            if wanted[place] and parameter is not None:
                total = terms.sum(outer) if outer else terms.clone()
                found[place] = (
                    total if total.dtype == parameter.dtype else total.to(parameter.dtype)
                )
        return tuple(found)

    is_plain = _is_ordinary(input, shape) and mean.dim() == input.dim()
    return [functools.partial(run, keeps) for keeps in (True, False)] if is_plain else []
