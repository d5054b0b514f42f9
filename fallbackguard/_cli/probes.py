"""The kernels that are known to fail, and a small call that reaches each."""

import importlib
from typing import Any, Callable, List, NamedTuple, Optional

import torch
import torch.nn.functional as F

Make = Callable[..., torch.Tensor]  # Makes a seeded input of the given shape.


class Probe(NamedTuple):
    kernel: str
    op: str
    run: Callable[[Make], List[torch.Tensor]]
    package: str = "torch"
    backward: Optional[str] = None  # The kernel of its backward pass, if that is tried too.


def _without_cudnn(make: Make) -> List[torch.Tensor]:
    torch.backends.cudnn.enabled = False  # Each probe has a process to itself.
    image, weight = make(1, 4, 16, 16), make(4, 4, 3, 3)
    return [F.conv2d(image, weight, dilation=2), F.conv2d(image, weight)]


def _max_pool(make: Make) -> List[torch.Tensor]:
    image = make(1, 4, 32, 32)
    return [F.max_pool2d(image, 2), F.max_pool2d(image, 2, return_indices=True)[0]]


def _boxes(make: Make) -> torch.Tensor:
    corners = make(40, 2).detach().cpu().float().mul(20).round()
    return torch.cat([corners, corners + 8], 1).to(make(1))


def _nms(make: Make) -> List[torch.Tensor]:
    scores = torch.linspace(0, 1, 40).to(make(1))
    return [importlib.import_module("torchvision.ops").nms(_boxes(make), scores, 0.45)]


def _roi(name: str) -> Callable[[Make], List[torch.Tensor]]:
    def run(make: Make) -> List[torch.Tensor]:
        rois = F.pad(_boxes(make).cpu().float(), (1, 0)).to(make(1))
        op = getattr(importlib.import_module("torchvision.ops"), name)
        return [op(make(1, 4, 32, 32), rois, (3, 3))]

    return run


def _cluster(name: str, call: Callable[[Any, torch.Tensor], torch.Tensor]) -> Probe:
    def run(make: Make) -> List[torch.Tensor]:
        # Whole numbers with no two gaps alike: exact in half, and free of ties.
        marks = [[0.0], [1.0], [4.0], [9.0], [15.0], [22.0], [32.0], [34.0]]
        found = call(importlib.import_module("torch_cluster"), torch.tensor(marks).to(make(1)))
        found = found.cpu()
        return [(found[0] * 8 + found[1]).sort()[0] if found.dim() == 2 else found]

    return Probe(f"{name}_kernel", name, run, "torch_cluster")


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
    Probe("roi_align", "roi_align", _roi("roi_align"), "torchvision"),
    Probe("roi_pool", "roi_pool", _roi("roi_pool"), "torchvision"),
    _cluster("radius", lambda cluster, x: cluster.radius(x, x, 6.5)),
    _cluster("knn", lambda cluster, x: cluster.knn(x, x, 3)),
    _cluster("fps", lambda cluster, x: cluster.fps(x, ratio=0.5, random_start=False)),
]
