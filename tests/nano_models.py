"""Sixteen of torchvision's models, and the ops of their training step that a Nano refuses."""

import torch
import torch.nn.functional as F

_POOLING, _DEPTHWISE = {"avg_pool2d", "avg_pool2d_backward"}, {"conv2d_backward"}
# On torch 1.10, with no cuDNN. The mock's tests hold this to the rule, and others to the forecast.
REFUSED_ON_1_10 = {
    "alexnet": set(),
    "vgg11": set(),
    "resnet18": set(),
    "squeezenet1_1": set(),
    "densenet121": _POOLING,
    "googlenet": set(),
    "inception_v3": _POOLING,
    "mobilenet_v2": _DEPTHWISE,
    "shufflenet_v2_x1_0": _DEPTHWISE,
    "mnasnet0_5": _DEPTHWISE,
    "mobilenet_v3_small": _DEPTHWISE,
    "efficientnet_b0": _DEPTHWISE,
    "segmentation.fcn_resnet50": set(),
    "segmentation.deeplabv3_resnet50": set(),
    "segmentation.lraspp_mobilenet_v3_large": _DEPTHWISE,
    "video.r3d_18": {"conv3d", "conv3d_backward"},
}


def make(name, side=224):
    """The model and its input, or None if this torchvision lacks it."""
    import torchvision

    family, _, short = name.rpartition(".")
    maker = getattr(getattr(torchvision.models, family, torchvision.models), short, None)
    if maker is None or (short == "inception_v3" and torchvision.__version__.startswith("0.5")):
        return None  # That Inception cannot skip its initialisation, which needs scipy.
    options = {"init_weights": False} if short in ("googlenet", "inception_v3") else {}
    if family == "segmentation":
        is_new = hasattr(torchvision.models, "get_model")
        options = {"weights_backbone": None} if is_new else {"pretrained_backbone": False}
    shape = {"r3d_18": (4, 56, 56), "inception_v3": (299, 299)}.get(short, (side, side))
    return maker(num_classes=21, **options), torch.rand(2, 3, *shape)


def loss(output):
    while not torch.is_tensor(output):
        output = output["out"] if isinstance(output, dict) else output[0]
    labels = torch.zeros(output.shape[:1] + output.shape[2:], dtype=torch.long)
    return F.cross_entropy(output, labels.to(output.device))
