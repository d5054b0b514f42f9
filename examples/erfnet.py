"""ERFNet, with `im2col` (its dilated convolutions) and the max pooling kernel refused."""

import demo
import torch
import torch.nn.functional as F
from torch import nn


class DilatedConv(nn.Conv2d):
    """On the boards that reported this, cuDNN took no dilated convolution, and `im2col` did."""

    def forward(self, x):
        before = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = False
        try:
            return super().forward(x)
        finally:
            torch.backends.cudnn.enabled = before


class Down(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.conv, self.pool = nn.Conv2d(before, after - before, 3, 2, 1), nn.MaxPool2d(2)
        self.norm = nn.BatchNorm2d(after, eps=1e-3)

    def forward(self, x):
        return F.relu(self.norm(torch.cat([self.conv(x), self.pool(x)], 1)))


class NonBottleneck(nn.Module):
    def __init__(self, width, dilation=1):
        super().__init__()
        layers = []
        for step in (1, dilation):
            conv = nn.Conv2d if step == 1 else DilatedConv
            layers += [
                conv(width, width, (3, 1), padding=(step, 0), dilation=(step, 1)),
                nn.ReLU(),
                conv(width, width, (1, 3), padding=(0, step), dilation=(1, step)),
                nn.BatchNorm2d(width, eps=1e-3),
                nn.ReLU(),
            ]
        self.layers = nn.Sequential(*layers[:-1])

    def forward(self, x):
        return F.relu(self.layers(x) + x)


def up(before, after):
    grow = nn.ConvTranspose2d(before, after, 3, 2, 1, output_padding=1)
    return [
        grow,
        nn.BatchNorm2d(after, eps=1e-3),
        nn.ReLU(),
        NonBottleneck(after),
        NonBottleneck(after),
    ]


def erfnet(classes=20):
    return nn.Sequential(
        Down(3, 16),
        Down(16, 64),
        *(NonBottleneck(64) for _ in range(5)),
        Down(64, 128),
        *(NonBottleneck(128, dilation) for dilation in (2, 4, 8, 16) * 2),
        *up(128, 64),
        *up(64, 16),
        nn.ConvTranspose2d(16, classes, 2, 2),
    )


def make(device, height=512):
    torch.manual_seed(0)
    image = torch.rand(1, 3, height, 2 * height).to(device)
    return demo.calibrate(erfnet().to(device), image), image


def evaluate(model, image):
    with torch.no_grad():
        return [model(image)]


def main(height=512):
    model, image = make(demo.device(), height)
    return demo.show(lambda: evaluate(model, image), "conv2d[dilated]", "max_pool2d")


if __name__ == "__main__":
    main()
