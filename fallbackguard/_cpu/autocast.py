"""The casts that CUDA autocast would have made. Autocast skips CPU tensors, so we make them."""

from typing import Tuple

import torch

from .._compat.dispatch import has_autocast_rule
from .._compat.modes import autocast_dtype
from .._core import containers, cures
from .._core.ops import Args, Kwargs, Op
from .._errors import CannotFallBack

# Ops in `_NARROW` run in autocast's narrow dtype, and ops in `_WIDEST` in the widest among their
# inputs'. Any other op that has an autocast rule runs in float32.
_NARROW = frozenset(
    "_convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d "
    "conv_transpose3d prelu addmm addmv addr addbmm baddbmm matmul mm mv bmm linear einsum "
    "chain_matmul linalg_multi_dot linalg_vecdot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell "
    "scaled_dot_product_attention".split()
)
_WIDEST = frozenset(
    "addcdiv addcmul atan2 bilinear cat cross dot vdot equal grid_sampler index_put scatter_add "
    "stack tensordot".split()
)
# Ops that have no autocast rule of their own, each with the op that it ends in, which has one.
_INHERITED = {
    **dict.fromkeys(("linalg_matmul", "lstm", "gru", "rnn_tanh", "rnn_relu"), "mm"),
    "cross_entropy_loss": "nll_loss",
    "nll_loss_nd": "nll_loss",
    **dict.fromkeys(("mvlgamma", "special_multigammaln", "trace"), "sum"),
}
# Ops that end in one with an autocast rule, where the input decides which one.
_UNPREDICTABLE = frozenset(["ldexp", "linalg_pinv", "pinverse", "matrix_exp", "linalg_matrix_exp"])


def is_special(name: str) -> bool:
    """Return whether autocast's own rules cannot be left to give this op its dtype."""
    return name in _INHERITED or name in _UNPREDICTABLE


def cast(op: Op, args: Args, kwargs: Kwargs) -> Tuple[Args, Kwargs]:
    """Return the arguments, in the dtype that autocast would give the op."""
    narrow = autocast_dtype()
    if narrow is None or not op.is_builtin or op.is_below_autograd or kwargs.get("out") is not None:
        return args, kwargs
    if op.name in _UNPREDICTABLE:
        raise CannotFallBack("its dtype under autocast cannot be known", cures.WITHOUT_AUTOCAST)
    name = _INHERITED.get(op.name, op.name)
    if not has_autocast_rule(f"aten::{name}"):
        return args, kwargs
    eligible = [
        tensor
        for tensor in containers.tensors((args, kwargs))
        if tensor.is_floating_point() and tensor.dtype != torch.float64
    ]
    all_narrow = all(tensor.dtype == narrow for tensor in eligible)
    dtype = narrow if name in _NARROW or (name in _WIDEST and all_narrow) else torch.float32
    return containers.replaced((args, kwargs), {id(t): t.to(dtype) for t in eligible})
