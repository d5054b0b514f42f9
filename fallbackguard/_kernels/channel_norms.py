"""Adapters for batch norm and group norm.

Where the channels are innermost in memory, the CPU's kernels add up the rows one by one in float32,
with a sum for each thread. Over a point cloud or a large image that loses two or three digits which
CUDA keeps, and the fewer the threads, the more. With the channels outermost they lose none.
"""

import functools
from typing import Any, List, Tuple

import torch
from torch import Tensor

from .._compat.cpython import native
from .._compat.tensors import is_subclass
from .layouts import Run, adopt, laid_out
from .registry import cpu_correction

_FEW_ROWS = 256  # A sum of no more rows than this is accurate as it is.
_IS_TRAINING = 5  # Its place among a batch norm's arguments.
_batch_norm_op = native(torch.batch_norm)


def _channels_last(input: Tensor) -> List[int]:
    return [0, *range(2, input.dim()), 1]


@functools.lru_cache(maxsize=None)
def _has_channels_last_kernel(dimensions: int) -> bool:
    """Whether the CPU's batch norm keeps that layout. It does for images, from about torch 1.10."""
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
        return result[0], adopt(result[1], mean), adopt(result[2], inverse_deviation)
    return result[0], mean, inverse_deviation


@cpu_correction("aten::group_norm")
def _group_norm(run: Run[Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Make the input contiguous, as torch does for CUDA. The result then has CUDA's layout too."""
    return run(input.contiguous(), *args, **kwargs)
