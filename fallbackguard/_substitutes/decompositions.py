"""torch 2's own decompositions, as substitutes for backward ops that have kernels of their own.

Only those that the conformance run proves are listed. torch's decompositions are imported on first
use, which takes a second or so.
"""

import functools
from typing import Any

import torch

from .._compat import dispatch
from .registry import cpu_substitute, gpu_substitute

WITHOUT_CPU_KERNEL = ("cudnn_batch_norm_backward", "_fused_rms_norm_backward")
PROVEN = (
    *WITHOUT_CPU_KERNEL,
    "native_batch_norm_backward",
    "native_group_norm_backward",
    "_softmax_backward_data",
    "_log_softmax_backward_data",
    "nll_loss_backward",
    "nll_loss2d_backward",
    "embedding_dense_backward",
    "reflection_pad1d_backward",
    "reflection_pad2d_backward",
    "reflection_pad3d_backward",
    "_prelu_kernel_backward",
    "glu_backward",
    "unfold_backward",
)


def _decomposed(name: str, *args: Any, **kwargs: Any) -> Any:
    """Compute the aten op with torch's decomposition of it."""
    decomposition = dispatch.decomposition_of(f"aten::{name}")
    if decomposition is None:
        raise NotImplementedError(f"this torch has no decomposition of {name}")
    return decomposition(*args, **kwargs)


def _decomposed_on_cpu(name: str, device: torch.device, *args: Any, **kwargs: Any) -> Any:
    return _decomposed(name, *args, **kwargs)


if dispatch.has_modes:
    for _name in PROVEN:
        gpu_substitute(f"aten::{_name}")(functools.partial(_decomposed, _name))
    for _name in WITHOUT_CPU_KERNEL:
        cpu_substitute(f"aten::{_name}")(functools.partial(_decomposed_on_cpu, _name))
