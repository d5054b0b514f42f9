"""What people do without fallbackguard."""

import copy
from typing import List

import erfnet
import pointnet2
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class PlainMode(TorchDispatchMode):
    """The obvious implementation. It cannot see an extension's op, only the torch ops inside."""

    def __init__(self, *failed):
        super().__init__()
        self.failed = set(failed)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func not in self.failed:
            try:
                return func(*args, **(kwargs or {}))
            except RuntimeError as error:
                if "too many resources" not in str(error):
                    raise
                self.failed.add(func)
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, func(*args, **kwargs))


def by_hand(fn, *args):
    return fn(*(arg.cpu() if torch.is_tensor(arg) else arg for arg in args)).to("cuda")


class ResizeByHand(nn.Module):
    def forward(self, x: torch.Tensor, size: List[int]) -> torch.Tensor:
        return F.interpolate(x.cpu(), size=size, mode="bilinear", align_corners=False).to(x.device)


def group_by_hand(pos, batch, ratio, r):
    return [part.to(pos.device) for part in pointnet2.group(pos.cpu(), batch.cpu(), ratio, r)]


class OnCpu(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer.cpu()  # Its weights move once, not with each frame.

    def forward(self, x):
        return by_hand(self.layer, x)


def erfnet_by_hand(model):
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, (erfnet.DilatedConv, nn.MaxPool2d)):
                setattr(parent, name, OnCpu(layer))
    return model
