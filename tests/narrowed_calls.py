"""Calls that reach each kernel of the narrowing list, for the mock's tests and the GPU's."""

import importlib.util

import torch
import torch.nn.functional as F

from .mock_cuda.cases import CASES, IMAGE, VOLUME, indices

_WORDS = "conv pool fold nearest linear bicubic grid_sample ctc_loss".split()
# Each is a function and its arguments. A shape stands for random values that need a gradient.
CALLS = {name: case for name, case in CASES.items() if any(word in name for word in _WORDS)}


def channels_last(name):
    fn, shape = CALLS[name]
    return lambda x: fn(x.contiguous(memory_format=torch.channels_last)), (2, 16, *shape[2:])


def ctc(frames, batch, labels, dtype=torch.float32):
    def run(x, targets):
        lengths = [frames] * batch, [labels] * batch
        return F.ctc_loss(x.to(dtype).log_softmax(2), targets, *lengths, reduction="none")

    return run, (frames, batch, 5), indices(4, batch, labels) + 1


def depthwise(size):
    return lambda x, weight: F.conv2d(x, weight, groups=4), IMAGE, (4, 1, size, size)


CALLS.update(
    {
        **{
            f"{name} channels last": channels_last(name)
            for name in ("nearest2d", "bilinear2d", "avg_pool2d")
        },
        "avg_pool3d overlapping": (lambda x: F.avg_pool3d(x, 3, 2), VOLUME),
        "avg_pool3d stride 1": (lambda x: F.avg_pool3d(x, 2, 1), VOLUME),
        "adaptive_avg_pool3d even": (lambda x: F.adaptive_avg_pool3d(x, 2), VOLUME),
        "adaptive_max_pool3d even": (lambda x: F.adaptive_max_pool3d(x, 2), VOLUME),
        "fractional_max_pool2d large": (
            lambda x, samples: torch._C._nn.fractional_max_pool2d(x, (2, 2), (9, 13), samples)[0],
            (2, 2, 20, 20),
            torch.rand(2, 2, 2),
        ),
        "fractional_max_pool3d large": (
            lambda x, at: torch._C._nn.fractional_max_pool3d(x, (2, 2, 2), (5, 5, 6), at)[0],
            (2, 2, 9, 9, 9),
            torch.rand(2, 2, 3),
        ),
        "nearest2d large": (lambda x: F.interpolate(x, (40, 70)), IMAGE),
        "conv2d depthwise 4x4": depthwise(4),
        "conv3d depthwise": (lambda x, w: F.conv3d(x, w, groups=2), VOLUME, (2, 1, 3, 3, 3)),
        "ctc_loss odd batch": ctc(90, 3, 40),
        "ctc_loss double": ctc(90, 7, 40, torch.float64),
    }
)
if importlib.util.find_spec("torchvision"):
    from torchvision import ops

    BOXES = torch.tensor([[0, 0, 0, 5, 6.0], [1, 1, 2, 7, 7]])
    for each in (ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool):
        CALLS[each.__name__] = (lambda x, boxes, op=each: op(x, boxes, (2, 2)), IMAGE, BOXES)
    CALLS["deform_conv2d"] = (ops.deform_conv2d, IMAGE, (2, 18, 6, 6), (3, 4, 3, 3))


def both_passes(name):
    """The call's result and its gradients, on the GPU."""
    fn, *given = CALLS[name]
    torch.manual_seed(0)
    args = [
        arg.cuda() if torch.is_tensor(arg) else torch.rand(arg).cuda().requires_grad_()
        for arg in given
    ]
    result = fn(*args)
    result = result[0] if isinstance(result, tuple) else result
    weights = torch.empty_like(result).copy_(torch.rand(result.shape))  # In the same layout.
    return result, torch.autograd.grad(result, [arg for arg in args if arg.requires_grad], weights)
