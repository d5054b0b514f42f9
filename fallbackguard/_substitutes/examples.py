"""A tiny call of each pybind11 function that has a substitute, showing the quirks that we know.

A fork of an extension may keep the names and change the kernels, so the substitute and the function
are compared on this call. The values are exact in float32, and leave the RNG state alone.
"""

from typing import Any, Callable, Dict, List, Sequence

import torch
from torch import Tensor

from .._compat.devices import CPU

Arguments = List[Any]


def _floats(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=CPU)


def _mixed(*shape: int) -> Tensor:
    """Return odd sixteenths between -1 and 1, in no order. None of them lies on a pixel."""
    count = torch.Size(shape).numel()
    return _floats([(7 * place % 13 - 6) / 8 + 1 / 16 for place in range(count)]).view(shape)


def _index(rows: Sequence[Any]) -> Tensor:
    return torch.tensor([rows], dtype=torch.int32, device=CPU)


def _cloud() -> Tensor:
    """Return eight points. The fourth is the farthest, near the origin. The first has six ties."""
    round_the_first = [[5, 4, 4], [3, 4, 4], [4, 5, 4], [4, 3, 4], [4, 4, 5], [4, 4, 3]]
    return _floats([[[4, 4, 4], *round_the_first[:2], [1 / 64, 0, 0], *round_the_first[2:]]])


def _queries() -> Tensor:
    """Return queries with 7, 0, 1 and 0 points within 1.5. The last two have a point at 1.5."""
    return _floats([[[4, 4, 4], [9, 9, 9], [5.5, 4, 4], [4, 4, 6.5]]])


def _triples() -> Tensor:
    return _index([[4, 0, 4], [1, 3, 2]])


def _sampling() -> Arguments:
    return [_cloud(), 6]


def _ball_query() -> Arguments:
    return [_queries(), _cloud(), 1.5, 3]


def _three_nn() -> Arguments:
    return [_queries(), _cloud()]


def _gather() -> Arguments:
    return [_mixed(1, 2, 5), _index([4, 0, 4])]


def _gather_gradient() -> Arguments:
    return [_mixed(1, 2, 3), _index([4, 0, 4]), 5]


def _group() -> Arguments:
    return [_mixed(1, 4, 5), _triples()]


def _group_gradient() -> Arguments:
    return [_mixed(1, 4, 2, 3), _triples(), 5]


def _interpolate() -> Arguments:
    return [_mixed(1, 4, 5), _triples(), _mixed(1, 2, 3)]


def _interpolate_gradient() -> Arguments:
    return [_mixed(1, 4, 2), _triples(), _mixed(1, 2, 3), 5]


# The kernel, the stride, the padding, which differs between the axes, the dilation and the groups.
_DCN_SETTINGS = (2, 2, 1, 1, 1, 0, 1, 1, 2)


def _dcn_tensors() -> Arguments:
    """Return the input, the weight, the bias, the offset and the mask."""
    shapes = [(1, 4, 3, 4), (2, 4, 2, 2), (2,), (1, 16, 4, 3), (1, 8, 4, 3)]
    return [_mixed(*shape) for shape in shapes]


def _dcn() -> Arguments:
    return [*_dcn_tensors(), *_DCN_SETTINGS]


def _dcn_gradients() -> Arguments:
    return [*_dcn_tensors(), _mixed(1, 2, 4, 3), *_DCN_SETTINGS]


def _attention_tensors() -> Arguments:
    """Return the value, the levels' shapes and starts, locations (some outside) and weights."""
    shapes, starts = torch.tensor([[2, 3], [1, 2]], device=CPU), torch.tensor([0, 6], device=CPU)
    locations = _mixed(1, 3, 2, 2, 2, 2) + 0.375
    return [_mixed(1, 8, 2, 4), shapes, starts, locations, _mixed(1, 3, 2, 2, 2)]


def _attention() -> Arguments:
    return [*_attention_tensors(), 1]


def _attention_gradients() -> Arguments:
    return [*_attention_tensors(), _mixed(1, 3, 8), 1]


# By qualified name, a function that returns the arguments, on the CPU. Where a kernel sizes its
# block by its input, the arguments make blocks of a few threads.
EXAMPLES: Dict[str, Callable[[], Arguments]] = {
    "pointnet2_ops::furthest_point_sampling": _sampling,
    "pointnet2_ops::ball_query": _ball_query,
    "pointnet2_ops::three_nn": _three_nn,
    "pointnet2_ops::gather_points": _gather,
    "pointnet2_ops::gather_points_grad": _gather_gradient,
    "pointnet2_ops::group_points": _group,
    "pointnet2_ops::group_points_grad": _group_gradient,
    "pointnet2_ops::three_interpolate": _interpolate,
    "pointnet2_ops::three_interpolate_grad": _interpolate_gradient,
    "DCNv2::dcn_v2_forward": _dcn,
    "DCNv2::dcn_v2_backward": _dcn_gradients,
    "MultiScaleDeformableAttention::ms_deform_attn_forward": _attention,
    "MultiScaleDeformableAttention::ms_deform_attn_backward": _attention_gradients,
}
