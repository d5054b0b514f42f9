"""The kernels that are known to fail, and a small call that reaches each."""

import functools
import importlib
from types import ModuleType
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple

import torch
import torch.nn.functional as F

from .._substitutes import CPU_SUBSTITUTES

Make = Callable[..., torch.Tensor]  # Makes a seeded input of the given shape.
_DOUBLE = (torch.float64,)
_EVERY_DTYPE = (torch.float32, torch.float16, torch.float64)


class Probe(NamedTuple):
    """A small call that launches one kernel, and returns the results to compare with the CPU's."""

    kernel: str
    op: str
    run: Callable[[Make], List[torch.Tensor]]
    package: str = "torch"
    backward: Optional[str] = None  # The kernel of its backward pass, if that is tried too.
    module: Optional[str] = None  # Where the op is, if it is a pybind11 function.
    dtypes: Tuple[torch.dtype, ...] = (torch.float32, torch.float16)


def _without_cudnn(make: Make) -> List[torch.Tensor]:
    """Convolve with cuDNN switched off, which makes torch launch `im2col`."""
    torch.backends.cudnn.enabled = False  # Each probe has a process to itself.
    image, weight = make(1, 4, 16, 16), make(4, 4, 3, 3)
    return [F.conv2d(image, weight, dilation=2), F.conv2d(image, weight)]


def _volume_without_cudnn(name: str) -> Callable[[Make], List[torch.Tensor]]:
    """Return the call that makes a 3D convolution launch `vol2col` or its inverse."""

    def run(make: Make) -> List[torch.Tensor]:
        torch.backends.cudnn.enabled = False
        return [getattr(F, name)(make(1, 2, 4, 6, 6), make(2, 2, 2, 2, 2))]

    return run


def _ctc_loss(frames: int, batch: int, make: Make) -> List[torch.Tensor]:
    """Call `ctc_loss` with targets in int64, which keep cuDNN out of it."""
    scores = make(frames, batch, 8)
    targets = torch.arange(10 * batch).view(batch, 10).fmod(7).add(1).to(scores.device)
    return [torch.ctc_loss(scores, targets, [frames] * batch, [10] * batch, reduction=0)]


def _deform_conv2d(make: Make) -> List[torch.Tensor]:
    convolve = importlib.import_module("torchvision.ops").deform_conv2d
    return [convolve(make(1, 2, 6, 6), make(1, 18, 4, 4), make(3, 2, 3, 3))]


def _max_pool(make: Make) -> List[torch.Tensor]:
    image = make(1, 4, 32, 32)
    return [F.max_pool2d(image, 2), F.max_pool2d(image, 2, return_indices=True)[0]]


def _boxes(make: Make) -> torch.Tensor:
    """Make 40 square boxes whose corners are whole numbers, and so exact in half precision."""
    corners = make(40, 2).detach().cpu().float().mul(20).round()
    return torch.cat([corners, corners + 8], 1).to(make(1))


def _nms(make: Make) -> List[torch.Tensor]:
    scores = torch.linspace(0, 1, 40).to(make(1))
    return [importlib.import_module("torchvision.ops").nms(_boxes(make), scores, 0.45)]


def _roi(name: str) -> Callable[[Make], List[torch.Tensor]]:
    """Return the call that probes one of torchvision's region-of-interest ops."""

    def run(make: Make) -> List[torch.Tensor]:
        image = make(1, 9, 32, 32)
        rois = F.pad(_boxes(make).cpu().float(), (1, 0)).to(image)
        op = getattr(importlib.import_module("torchvision.ops"), name)
        return [op(image, rois, (3, 3))]

    return run


def _cluster(name: str, call: Callable[[ModuleType, torch.Tensor], torch.Tensor]) -> Probe:
    """Return the probe of a torch_cluster op. `call` takes that module and some points."""

    def run(make: Make) -> List[torch.Tensor]:
        # The marks are whole numbers with no two gaps alike, so exact in half and free of ties.
        marks = [[0.0], [1.0], [4.0], [9.0], [15.0], [22.0], [32.0], [34.0]]
        found = call(importlib.import_module("torch_cluster"), torch.tensor(marks).to(make(1)))
        found = found.cpu()
        if found.dim() == 2:  # Edges may come in any order, so each becomes a number to sort.
            found = (found[0] * len(marks) + found[1]).sort()[0]
        return [found]

    return Probe(f"{name}_kernel", name, run, "torch_cluster", dtypes=_EVERY_DTYPE)


def _function_of(module: str, name: str, like: torch.Tensor) -> Callable[..., Any]:
    """Return the pybind11 function, or its CPU substitute if `like` is on the CPU.

    Such a function has no CPU path of its own to compare the GPU with.
    """
    if like.device.type == "cpu":
        extension = {"_ext": "DCNv2"}.get(module, module.partition(".")[0])
        return functools.partial(CPU_SUBSTITUTES[f"{extension}::{name}"], like.device)
    if like.dtype != torch.float32:
        raise RuntimeError(f"{name} is not implemented for {like.dtype}")
    function: Callable[..., Any] = getattr(importlib.import_module(module), name)
    return function


def _pybind11(module: str, name: str, arguments: Callable[[Make], List[Any]]) -> Probe:
    """Return the probe of a pybind11 function."""

    def run(make: Make) -> List[torch.Tensor]:
        given = arguments(make)
        found = _function_of(module, name, given[0])(*given)
        return found if isinstance(found, list) else [found]

    return Probe(name, name, run, module.partition(".")[0], module=module)


def _index(make: Make, *shape: int) -> torch.Tensor:
    """Make int32 indices below 500."""
    values = make(*shape)
    return values.cpu().float().mul(500).int().to(values.device)


def _attention(make: Make) -> List[torch.Tensor]:
    """Make the tensors for deformable attention over two levels, with two heads."""
    value = make(1, 20, 2, 32)
    levels = [torch.tensor(each).to(value.device) for each in ([[4, 4], [2, 2]], [0, 16])]
    return [value, *levels, make(1, 5, 2, 2, 3, 2), make(1, 5, 2, 2, 3)]


def _deformable(make: Make) -> List[torch.Tensor]:
    """Make DCNv2's input, weight, bias, offset and mask."""
    return [make(1, 2, 6, 6), make(3, 2, 3, 3), make(3), make(1, 18, 6, 6), make(1, 9, 6, 6)]


def _spline(make: Make) -> List[torch.Tensor]:
    x = make(6, 4)
    ends = torch.tensor([[0, 1, 2, 3, 4], [1, 2, 3, 4, 5]])
    sizes = torch.tensor([3, 3])
    is_open = torch.ones(2, dtype=torch.uint8)
    given = [x, ends, make(5, 2), make(9, 4, 2), sizes, is_open]
    spline_conv = importlib.import_module("torch_spline_conv").spline_conv
    return [spline_conv(*[each.to(x.device) for each in given])]


# 512 points give these kernels their largest block.
_POINTNET2: Dict[str, Callable[[Make], List[Any]]] = {
    "furthest_point_sampling": lambda make: [make(1, 512, 3), 8],
    "ball_query": lambda make: [make(1, 512, 3), make(1, 64, 3), 0.3, 4],
    "three_nn": lambda make: [make(1, 512, 3), make(1, 64, 3)],
    "gather_points": lambda make: [make(1, 2, 512), _index(make, 1, 512)],
    "gather_points_grad": lambda make: [make(1, 2, 512), _index(make, 1, 512), 512],
    "group_points": lambda make: [make(1, 2, 512), _index(make, 1, 512, 2)],
    "group_points_grad": lambda make: [make(1, 2, 512, 2), _index(make, 1, 512, 2), 512],
    "three_interpolate": lambda make: [make(1, 2, 512), _index(make, 1, 512, 3), make(1, 512, 3)],
    "three_interpolate_grad": lambda make: [
        make(1, 2, 512),
        _index(make, 1, 512, 3),
        make(1, 512, 3),
        512,
    ],
}
_ATTENTION = "MultiScaleDeformableAttention"
# DCNv2 takes two numbers each for kernel, stride, padding and dilation, and then the groups.
_LAYER = [3, 3, 1, 1, 1, 1, 1, 1, 1]

PROBES = [
    Probe(
        "upsample_bilinear2d",
        "upsample_bilinear2d",
        lambda make: [F.interpolate(make(1, 3, 40, 40), (64, 64), None, "bilinear", False)],
        backward="upsample_bilinear2d_backward",
    ),
    Probe(
        "upsample_nearest2d",
        "upsample_nearest2d",
        lambda make: [F.interpolate(make(1, 3, 32, 32), (64, 64))],
        backward="upsample_nearest2d_backward",
    ),
    Probe("im2col", "im2col", lambda make: [F.unfold(make(1, 4, 16, 16), 3)], backward="col2im"),
    Probe("im2col", "conv2d", _without_cudnn),
    Probe(
        "conv_depthwise2d_forward",
        "conv2d",
        lambda make: [F.conv2d(make(1, 4, 16, 16), make(4, 1, 3, 3), groups=4)],
        backward="conv_depthwise2d_backward",
    ),
    Probe("max_pool_forward", "max_pool2d", _max_pool, backward="max_pool_backward"),
    Probe(
        "avg_pool2d",
        "avg_pool2d",
        lambda make: [F.avg_pool2d(make(1, 4, 32, 32), 2)],
        backward="avg_pool2d_backward",
        dtypes=_EVERY_DTYPE,
    ),
    Probe(
        "avg_pool2d",
        "avg_pool1d",
        lambda make: [F.avg_pool1d(make(1, 4, 32), 2)],
        backward="avg_pool2d_backward",
        dtypes=_EVERY_DTYPE,
    ),
    Probe(
        "conv_depthwise2d_forward",
        "conv1d",
        lambda make: [F.conv1d(make(1, 4, 16), make(4, 1, 3), stride=2, groups=4)],
        backward="conv_depthwise2d_backward",
    ),
    Probe("vol2col", "conv3d", _volume_without_cudnn("conv3d"), backward="vol2im"),
    Probe(
        "vol2im",
        "conv_transpose3d",
        _volume_without_cudnn("conv_transpose3d"),
        backward="vol2col",
        dtypes=_EVERY_DTYPE,
    ),
    Probe(
        "upsample_linear1d",
        "upsample_linear1d",
        lambda make: [F.interpolate(make(1, 3, 40), 64, None, "linear", False)],
        backward="upsample_linear1d_backward",
    ),
    Probe(
        "ctc_loss_log_alpha",
        "ctc_loss",
        functools.partial(_ctc_loss, 26, 32),  # Sizes that fill the forward pass's block.
        dtypes=(torch.float32, torch.float64),
    ),
    Probe(
        "ctc_loss_log_alpha",
        "ctc_loss",
        functools.partial(_ctc_loss, 100, 8),  # Sizes that fill only the backward pass's block.
        backward="ctc_loss_backward",
        dtypes=(torch.float32, torch.float64),
    ),
    Probe(
        "pdist",
        "pdist",
        lambda make: [torch.pdist(make(20, 8), 3)],
        backward="pdist_backward",
        dtypes=(torch.float32, torch.float64),
    ),
    # A Nano is predicted to refuse the next five only in float64.
    Probe(
        "cdist",
        "cdist",
        lambda make: [torch.cdist(make(20, 8), make(10, 8), 3)],
        backward="cdist_backward",
        dtypes=_DOUBLE,
    ),
    Probe(
        "cunn_SpatialSoftMaxForward",
        "softmax",
        lambda make: [make(2, 4, 40, 40).softmax(1)],
        dtypes=_DOUBLE,
    ),
    Probe(
        "batch_norm_collect_statistics",
        "batch_norm",
        lambda make: [F.batch_norm(make(4000, 4), None, None, training=True)],
        dtypes=_DOUBLE,
    ),
    Probe(
        "compute_mode",
        "mode",
        lambda make: [torch.arange(2000.0).clamp(min=5).repeat(2, 1).to(make(1)).mode()[0]],
        dtypes=_DOUBLE,
    ),
    Probe(
        "sampleMultinomialOnce",
        "multinomial",
        lambda make: [torch.eye(3, 3000)[1:].to(make(1)).multinomial(1)],
        dtypes=_DOUBLE,
    ),
    Probe(
        "grid_sampler_2d",
        "grid_sampler",
        lambda make: [
            F.grid_sample(make(1, 2, 4, 4), make(1, 6, 6, 2).detach(), align_corners=True)
        ],
        backward="grid_sampler_2d_backward",
    ),
    Probe(
        "layer_norm",
        "layer_norm",
        lambda make: [F.layer_norm(make(8, 64), (64,), make(64), make(64))],
        backward="layer_norm_backward",
    ),
    Probe("topk", "topk", lambda make: [make(2, n).topk(100)[0] for n in (500, 200000)]),
    Probe("nms_kernel", "nms", _nms, "torchvision"),
    *[
        Probe(name, name, _roi(name), "torchvision", f"{name}_backward", dtypes=_EVERY_DTYPE)
        for name in ("roi_align", "ps_roi_align")
    ],
    Probe(
        "deformable_im2col",
        "deform_conv2d",
        _deform_conv2d,
        "torchvision",
        backward="deformable_col2im",
        dtypes=_EVERY_DTYPE,
    ),
    Probe("roi_pool", "roi_pool", _roi("roi_pool"), "torchvision"),
    _cluster("radius", lambda cluster, x: cluster.radius(x, x, 6.5)),
    _cluster("knn", lambda cluster, x: cluster.knn(x, x, 3)),
    _cluster("nearest", lambda cluster, x: cluster.nearest(x, x[:3]))._replace(dtypes=_DOUBLE),
    _cluster("grid", lambda cluster, x: cluster.grid_cluster(x, x.new_tensor([5.0]))),
    _cluster("fps", lambda cluster, x: cluster.fps(x, ratio=0.5, random_start=False)),
    Probe("spline_conv", "spline_weighting", _spline, "torch_spline_conv", "spline_weighting_bw"),
    *[_pybind11("pointnet2_ops._ext", name, given) for name, given in _POINTNET2.items()],
    _pybind11(_ATTENTION, "ms_deform_attn_forward", lambda make: [*_attention(make), 1]),
    _pybind11(_ATTENTION, "ms_deform_attn_backward", lambda m: [*_attention(m), m(1, 5, 64), 1]),
    _pybind11("_ext", "dcn_v2_forward", lambda make: [*_deformable(make), *_LAYER]),
    _pybind11("_ext", "dcn_v2_backward", lambda m: [*_deformable(m), m(1, 3, 6, 6), *_LAYER]),
]
