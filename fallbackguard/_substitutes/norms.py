"""Layer norm, batch norm and group norm: GPU substitutes, and CUDA's accuracy on the CPU.

Layer norm: the CPU's backward kernel computes the input's gradient as
`a * gradient + b * input + c`. Where a row's mean is large beside its spread, the last two terms
nearly cancel, and little but their rounding errors is left. CUDA's kernel subtracts the mean first.
Shifting a row changes neither its layer norm nor any derivative of that, so the CPU is given rows
that are centred already.

Batch norm and group norm: where the channels are innermost in memory, the CPU's kernels add up the
rows one by one in float32, with a sum for each thread. Over a point cloud or a large image that
loses two or three digits which CUDA keeps, and the fewer the threads, the more. With the channels
outermost the kernels lose none.
"""

import functools
from typing import Any, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from .._compat.cpython import native
from .._compat.dispatch import cpp_function, has_modes
from .._compat.tensors import is_subclass
from .corrections import copy_with_layout, laid_out
from .registry import Run, cpu_correction, cpu_substitute, gpu_substitute
from .windows import Gradients, copied_if_strided, widened

_layer_norm_op = native(torch.layer_norm)
_FEW_ROWS = 256  # A sum of no more rows than this is accurate as it is.
_IS_TRAINING = 5  # The place of `training` among a batch norm's arguments.
_batch_norm_op = native(torch.batch_norm)


def _has_ordinary_rows(input: Tensor, shape: Sequence[int]) -> bool:
    """Whether the input is a plain, non-empty float tensor whose last dimensions are `shape`."""
    fits = 0 < len(shape) <= input.dim() and list(input.shape[-len(shape) :]) == list(shape)
    return fits and input.numel() > 0 and input.is_floating_point() and not is_subclass(input)


def _widened_if_given(parameter: Optional[Tensor]) -> Optional[Tensor]:
    return None if parameter is None else widened(parameter)


@cpu_substitute("aten::layer_norm")
def layer_norm_on_cpu(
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
    if not isinstance(normalized_shape, (list, tuple)) or not _has_ordinary_rows(
        input, normalized_shape
    ):
        return NotImplemented
    rows = widened(input)
    centred = rows - rows.detach().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    parameters = map(_widened_if_given, (weight, bias))
    return _layer_norm_op(centred, normalized_shape, *parameters, eps, cudnn_enable).to(input.dtype)


def _layer_norm_backward_on_cpu(run: Run[Gradients], *args: Any, **kwargs: Any) -> Gradients:
    """Run the CPU's backward kernel on centred rows, in at least float32."""
    if kwargs:  # Autograd passes no keywords, and the `out=` form must write to its own tensors.
        return run(*args, **kwargs)
    gradient, input, shape, mean, scale, weight, bias, wanted = args
    if not _has_ordinary_rows(input, shape):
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
    cpu_correction("aten::native_layer_norm_backward")(_layer_norm_backward_on_cpu)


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
    return _has_ordinary_rows(input, normalized_shape)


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
        out = out * widened(copied_if_strided(weight))
    if bias is not None:
        out = out + widened(bias)
    return out.to(input.dtype).contiguous()


def _accepts_layer_norm_backward(gradient: Tensor, input: Tensor, *saved: Any) -> bool:
    shape, mean = saved[:2]
    return _has_ordinary_rows(input, shape) and mean.dim() == input.dim()


@gpu_substitute("aten::native_layer_norm_backward", accepts=_accepts_layer_norm_backward)
def layer_norm_backward(gradient: Tensor, input: Tensor, *saved: Any) -> Gradients:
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


def _channels_last(input: Tensor) -> List[int]:
    return [0, *range(2, input.dim()), 1]


@functools.lru_cache(maxsize=None)
def _has_channels_last_kernel(dimensions: int) -> bool:
    """Whether the CPU's batch norm keeps channels last, as for images from about torch 1.10."""
    sample = torch.ones([2] * dimensions, dtype=torch.float32, device="cpu")
    sample = laid_out(sample, _channels_last(sample))
    return not _batch_norm_op(sample, None, None, None, None, True, 0.1, 1.0, False).is_contiguous()


def _sums_many_rows(input: Tensor) -> bool:
    """Whether the CPU's batch norm would add up this input's rows one by one."""
    if is_subclass(input) or input.dim() < 2 or input.numel() <= _FEW_ROWS * input.size(1):
        return False
    if not input.is_contiguous() and not _has_channels_last_kernel(input.dim()):
        return False
    return input.permute(*_channels_last(input)).is_contiguous()


def _by_channel(run: Run[Any], *args: Any, **kwargs: Any) -> Any:
    """Run a batch norm, in training with each channel's values side by side."""
    is_training = len(args) > _IS_TRAINING + 1 and args[_IS_TRAINING]
    if kwargs or not is_training or not _sums_many_rows(args[0]):
        return run(*args, **kwargs)
    swapped = args[0].transpose(0, 1)
    result = run(swapped.contiguous().view(1, len(swapped), -1), *args[1:])

    def restored(out: Tensor) -> Tensor:
        return laid_out(out.view(swapped.shape).transpose(0, 1), _channels_last(swapped))

    if isinstance(result, Tensor):
        return restored(result)
    return (restored(result[0]), *result[1:])


cpu_correction("aten::batch_norm")(_by_channel)


@cpu_correction("aten::native_batch_norm", "aten::_native_batch_norm_legit")
def _batch_norm(run: Run[Tuple[Tensor, ...]], *args: Any, **kwargs: Any) -> Tuple[Tensor, ...]:
    """Add the mean and the inverse deviation, which CUDA returns even in evaluation."""
    result: Tuple[Tensor, ...] = _by_channel(run, *args, **kwargs)
    if len(args) != 8:
        return result
    running_mean, running_variance, is_training, _, eps = args[3:]
    if is_training:
        return result
    # On torch 1.4 the CPU returns None for the statistics.
    dtype = running_mean.dtype if result[1] is None else result[1].dtype
    mean = running_mean.detach().to(dtype).clone()
    inverse_deviation = (running_variance.detach().to(dtype) + eps).rsqrt()
    if "out" in kwargs:
        return (
            result[0],
            copy_with_layout(result[1], mean),
            copy_with_layout(result[2], inverse_deviation),
        )
    return result[0], mean, inverse_deviation


@cpu_correction("aten::group_norm")
def _group_norm(run: Run[Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Make the input contiguous, as torch does for CUDA. The result then has CUDA's layout too."""
    return run(input.contiguous(), *args, **kwargs)
