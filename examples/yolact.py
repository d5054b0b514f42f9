"""YOLACT's resize, scripted FPN and prototype head, with `upsample_bilinear2d` refused.

As in YOLACT's video evaluation, frames run in a thread pool and CUDA is the default tensor type.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import List

import demo
import torch
import torch.nn.functional as F
import torchvision
from torch import nn


class Resize(nn.Module):
    def forward(self, x: torch.Tensor, size: List[int]) -> torch.Tensor:
        return F.interpolate(x, size=size, mode="bilinear", align_corners=False)


class FPN(nn.Module):
    def __init__(self, resize):
        super().__init__()
        self.resize = resize
        self.lateral3, self.lateral4, self.lateral5 = (
            nn.Conv2d(c, 256, 1) for c in (512, 1024, 2048)
        )
        self.smooth3, self.smooth4, self.smooth5 = (nn.Conv2d(256, 256, 3, 1, 1) for _ in range(3))
        self.down = nn.ModuleList([nn.Conv2d(256, 256, 3, 2, 1) for _ in range(2)])

    def forward(self, stages: List[torch.Tensor]) -> List[torch.Tensor]:
        c3, c4, c5 = stages
        p5 = self.lateral5(c5)
        p4 = self.lateral4(c4) + self.resize(p5, [c4.size(2), c4.size(3)])
        p3 = self.lateral3(c3) + self.resize(p4, [c3.size(2), c3.size(3)])
        levels = [F.relu(self.smooth3(p3)), F.relu(self.smooth4(p4)), F.relu(self.smooth5(p5))]
        for down in self.down:
            levels.append(down(levels[-1]))
        return levels


def conv_relu(channels_out=256, size=3):
    return nn.Sequential(nn.Conv2d(256, channels_out, size, padding=size // 2), nn.ReLU(True))


class Yolact(nn.Module):
    def __init__(self, size=550, resize=Resize):
        super().__init__()
        self.size, self.resize = size, resize()
        net = torchvision.models.resnet50()
        self.stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1)
        self.stages = nn.ModuleList([net.layer2, net.layer3, net.layer4])
        self.fpn = FPN(resize())
        if hasattr(torch.jit, "script"):  # The newest torch has dropped TorchScript.
            self.fpn = torch.jit.script(self.fpn)
        self.before = nn.Sequential(conv_relu(), conv_relu(), conv_relu())
        self.after = nn.Sequential(nn.ReLU(), conv_relu(), conv_relu(32, 1))

    def forward(self, frame):
        x = self.resize(frame.permute(0, 3, 1, 2).contiguous(), [self.size, self.size])
        x, stages = self.stem((x - 116.0) / 57.5), []
        for stage in self.stages:
            x = stage(x)
            stages.append(x)
        levels = self.fpn(stages)
        x = self.before(levels[0])
        return [self.after(self.resize(x, [2 * x.size(2), 2 * x.size(3)]))] + levels


@contextlib.contextmanager
def default_tensors_on(device):
    if device.type == "cuda":
        torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        yield
    finally:
        torch.set_default_tensor_type("torch.FloatTensor")


def make(device, size=550, resize=Resize):
    torch.manual_seed(0)
    frames = [(torch.rand(1, 480, 640, 3) * 255).to(device) for _ in range(4)]
    return demo.calibrate(Yolact(size, resize).to(device), frames[0]), frames


def evaluate(model, frames):
    def one(frame):
        with torch.no_grad():
            return model(frame)

    with default_tensors_on(frames[0].device), ThreadPoolExecutor(2) as pool:
        return [tensor for outputs in pool.map(one, frames) for tensor in outputs]


def main(size=550):
    model, frames = make(demo.device(), size)
    return demo.show(lambda: evaluate(model, frames), "upsample_bilinear2d")


if __name__ == "__main__":
    main()
