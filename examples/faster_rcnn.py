"""torchvision's Faster R-CNN, with `topk`, `nms` and `roi_align` refused."""

import inspect

import demo
import torch
from torchvision.models.detection import fasterrcnn_resnet50_fpn


def make(device, size=480, **options):
    torch.manual_seed(0)
    new = "weights" in inspect.signature(fasterrcnn_resnet50_fpn).parameters
    untrained = {"weights_backbone": None} if new else {"pretrained_backbone": False}
    model = fasterrcnn_resnet50_fpn(num_classes=5, min_size=size, **untrained, **options).to(device)
    image = torch.rand(3, size, size * 4 // 3).to(device)
    demo.calibrate(model.backbone, model.transform([image])[0].tensors)
    return model.eval(), image


def evaluate(model, image):
    with torch.no_grad():
        (found,) = model([image])
    # Scaled so that one relative difference speaks for all three.
    return [found["boxes"] / image.size(2), found["scores"], found["labels"].float() / 5]


def main(size=480, **options):
    model, image = make(demo.device(), size, **options)
    return demo.show(lambda: evaluate(model, image), "topk", "nms", "roi_align")


if __name__ == "__main__":
    main()
