"""Training SegNet with bilinear upsampling, when the resize's backward kernel is refused."""

import copy

import demo
import torch
from torch import nn

import fallbackguard

VGG16 = [(64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512)]


def convolutions(*widths):
    for before, after in zip(widths, widths[1:]):
        yield from (nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(True))


def segnet(classes=4, thinning=1):
    stages = [[width // thinning for width in stage] for stage in VGG16]
    inputs = [3] + [stage[-1] for stage in stages[:-1]]
    layers = []
    for before, stage in zip(inputs, stages):
        layers += [*convolutions(before, *stage), nn.MaxPool2d(2)]
    for after, stage in zip(reversed(inputs), reversed(stages)):
        grow = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=False)
        layers += [grow, *convolutions(*stage, *([after] if after != 3 else []))]
    return nn.Sequential(*layers, nn.Conv2d(stages[0][0], classes, 3, padding=1))


def make(device, size=64, thinning=1):
    torch.manual_seed(0)
    labels = (
        torch.randint(4, (4, 4, 4)).repeat_interleave(size // 4, 1).repeat_interleave(size // 4, 2)
    )
    images = torch.rand(4, 3)[labels].permute(0, 3, 1, 2) + 0.1 * torch.randn(4, 3, size, size)
    return segnet(4, thinning).to(device), images.contiguous().to(device), labels.to(device)


def step(model, images, labels):
    """The loss, then each parameter's gradient."""
    model.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    return [loss.detach()] + [parameter.grad.clone() for parameter in model.parameters()]


def main(steps=20, thinning=1):
    model, images, labels = make(demo.device(), thinning=thinning)
    gap = demo.show(
        lambda: step(copy.deepcopy(model), images, labels), "upsample_bilinear2d_backward"
    )

    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    with fallbackguard.testing.refuse("upsample_bilinear2d", "upsample_bilinear2d_backward"):
        with fallbackguard.enabled():
            losses = []
            for _ in range(steps):
                losses.append(step(model, images, labels)[0].item())
                optimizer.step()
    print(f"with the forward refused too, the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    return gap, losses


if __name__ == "__main__":
    main()
