"""The peak of GPU memory in healthy training.

The cases that need only torch also run on the mock runtime, where old torch's allocator is real:

    scripts/in-env torch1.4 tests/mock_cuda/with-mock python -m benchmarks.memory
"""

import functools
import gc
import importlib.util

import torch
import torch.nn.functional as F
from torch import nn

import fallbackguard


def peaks(step):
    """The most bytes that a step has at once, weights included: unguarded, and in a scope."""
    step()  # The first makes the optimizer's state, and the libraries' workspaces.
    found = []
    for run in (step, fallbackguard.enabled()(step)):
        fallbackguard.reset()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        run()
        found.append(torch.cuda.max_memory_allocated())
    return found


def _depthwise():
    return nn.Conv2d(16, 16, 3, padding=1, groups=16)  # The mock has no cuBLAS.


def residual_blocks():
    layers = [
        _depthwise,
        lambda: nn.BatchNorm2d(16),
        nn.ReLU,
        _depthwise,
        lambda: nn.BatchNorm2d(16),
    ]
    blocks = [nn.Sequential(*[make() for make in layers]).cuda() for _ in range(10)]

    def step():
        x = torch.ones(4, 16, 64, 64).cuda()
        for block in blocks:
            x = torch.relu(block(x) + x)
        x.backward(x.detach())

    return step


def upsampling_decoder():
    layers = [_depthwise().cuda() for _ in range(4)]

    def step():
        x = torch.ones(4, 16, 16, 16).cuda()
        for layer in layers:
            x = F.interpolate(layer(x), scale_factor=2, mode="bilinear", align_corners=False) + 1
        x.backward(x.detach())

    return step


def regions(name):
    import torchvision

    features = torch.rand(4, 64, 256, 256).cuda().requires_grad_()
    box, pool = torch.tensor([[0, 0, 0, 9, 9.0]]).cuda(), getattr(torchvision.ops, name)

    def step():
        features.grad = None
        sum(pool(features + level, box, (7, 7)).sum() for level in range(10)).backward()

    return step


def graph_network():
    from torch_scatter import scatter_max

    layers = [nn.Linear(128, 128).cuda() for _ in range(6)]
    nodes, (source, target) = (
        torch.rand(20000, 128).cuda(),
        torch.randint(20000, (2, 200000)).cuda(),
    )

    def step():
        x = nodes
        for layer in layers:
            x = scatter_max(layer(x)[source], target, 0, dim_size=len(nodes))[0].relu()
        x.sum().backward()

    return step


def cases():
    """By its title, the function that makes each case's step."""
    found = {"residual blocks": residual_blocks, "upsampling decoder": upsampling_decoder}
    if hasattr(torch, "compile"):  # These are for a real GPU.
        from tests.gpu.trained_models import NAMES, Training

        found.update({name: functools.partial(regions, name) for name in ("roi_align", "roi_pool")})
        found.update({name: lambda name=name: Training(name, batch=8).step for name in NAMES})
        if importlib.util.find_spec("torch_scatter"):
            found["GNN with scatter_max"] = graph_network
    return found


def training_memory():
    for name, make in cases().items():
        plain, guarded = peaks(make())
        yield "memory", name, "unguarded, MB", [plain / 1e6] * 3
        yield "memory", name, "in a scope / unguarded", [guarded / plain] * 3


ALL = [training_memory]

if __name__ == "__main__":
    import mock_cuda  # noqa: F401

    for _, case, figure, values in training_memory():
        print(f"{case:<24}{figure:<26}{values[0]:9.3f}")
