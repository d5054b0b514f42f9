"""Layer norm: stand-ins, and CPU reruns whose gradients are as accurate as CUDA's.

The CPU's backward kernel computes the input's gradient as `a * gradient + b * input + c`. Where a
row's mean is large beside its spread, the last two terms nearly cancel, and little but their
rounding errors is left. CUDA's kernel subtracts the mean first. Shifting a row changes neither its
layer norm nor any derivative of that, so the CPU is given rows that are centred already.
"""

from typing import Any, List, Optional, Sequence

import torch
from torch import Tensor

from .._compat.cpython import native
from .._compat.dispatch import cpp_function, has_modes
from .._compat.tensors import is_subclass
from .layouts import Run
from .registry import cpu_correction, cpu_substitute, gpu_substitute
from .windows import Gradients, widened

_layer_norm = native(torch.layer_norm)


def _is_ordinary(input: Tensor, shape: Sequence[int]) -> bool:
    """Whether the input is a plain, non-empty float tensor whose last dimensions are `shape`."""
    fits = 0 < len(shape) <= input.dim() and list(input.shape[-len(shape) :]) == list(shape)
    return fits and input.numel() > 0 and input.is_floating_point() and not is_subclass(input)


def _widened_if_given(parameter: Optional[Tensor]) -> Optional[Tensor]:
    return None if parameter is None else widened(parameter)


@cpu_substitute("aten::layer_norm")
def on_cpu(
    device: torch.device,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Optional[Tensor] = None,
    bias: Optional[Tensor] = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    """Normalise centred rows, or return NotImplemented if the input needs no gradient.

    A forward pass that is rerun on the CPU leaves the CPU's backward kernel in the graph.
    """
    if not (input.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    if not isinstance(normalized_shape, (list, tuple)) or not _is_ordinary(input, normalized_shape):
        return NotImplemented
    rows = widened(input)
    centred = rows - rows.detach().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    parameters = map(_widened_if_given, (weight, bias))
    return _layer_norm(centred, normalized_shape, *parameters, eps, cudnn_enable).to(input.dtype)


def _backward_on_cpu(run: Run[Gradients], *args: Any, **kwargs: Any) -> Gradients:
    """Run the CPU's backward kernel on centred rows, in at least float32."""
    if kwargs:  # Autograd passes no keywords, and the `out=` form must write to its own tensors.
        return run(*args, **kwargs)
    gradient, input, shape, mean, scale, weight, bias, wanted = args
    if not _is_ordinary(input, shape):
        return run(*args)
    one_for_each_row = [*input.shape[: -len(shape)], *[1] * len(shape)]
    centred = widened(input) - widened(mean).detach().reshape(one_for_each_row)
    statistics = (torch.zeros_like(widened(mean)), widened(scale))
    parameters = map(_widened_if_given, (weight, bias))
    found = run(widened(gradient), centred, shape, *statistics, *parameters, wanted)
    return tuple(
        None if result is None else result.to(source.dtype)
        for result, source in zip(found, (input, weight, bias))
    )


if has_modes:  # Only then is a backward op rerun alone. Old torch's has other arguments.
    cpu_correction("aten::native_layer_norm_backward")(_backward_on_cpu)


def _accepts_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Optional[Tensor] = None,
    bias: Optional[Tensor] = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> bool:
    for parameter in (weight, bias):
        if parameter is not None and list(parameter.shape) != list(normalized_shape):
            return False
    return _is_ordinary(input, normalized_shape)


@gpu_substitute("aten::layer_norm", accepts=_accepts_layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Optional[Tensor] = None,
    bias: Optional[Tensor] = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """Compute the forward pass as means and elementwise ops, in at least float32."""
    rows = widened(input).flatten(-len(normalized_shape))
    rows = rows - rows.mean(-1, keepdim=True)
    out = (rows * ((rows * rows).mean(-1, keepdim=True) + eps).rsqrt()).reshape(input.shape)
    if weight is not None:
        out = out * widened(weight)
    if bias is not None:
        out = out + widened(bias)
    return out.to(input.dtype).contiguous()


def _accepts_layer_norm_backward(gradient: Tensor, input: Tensor, *saved: Any) -> bool:
    shape, mean = saved[:2]
    return _is_ordinary(input, shape) and mean.dim() == input.dim()


@gpu_substitute("aten::native_layer_norm_backward", accepts=_accepts_layer_norm_backward)
def backward(gradient: Tensor, input: Tensor, *saved: Any) -> Gradients:
    """Compute the parameters' gradients as sums, and the input's with the op's own kernel.

    The input's kernel is a small one, and is seldom the one refused. torch's own decomposition of
    this op launches twice as many kernels.
    """
    shape, mean, scale, weight, bias, wanted = saved
    outer = list(range(input.dim() - len(shape)))
    given = widened(gradient)
    product = given * (input - mean).mul_(scale)
    found: List[Optional[Tensor]] = [None] * 3
    if wanted[0]:
        kernel = cpp_function(torch.ops.aten.native_layer_norm_backward.default)
        found[0] = kernel(gradient, input, *saved[:-1], [True, False, False])[0]
    for place, terms, parameter in ((1, product, weight), (2, given, bias)):
        if wanted[place] and parameter is not None:
            total = terms.sum(outer) if outer else terms.clone()
            if total.dtype != parameter.dtype:
                total = total.to(parameter.dtype)
            found[place] = total
    return tuple(found)
