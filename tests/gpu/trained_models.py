"""Six models whose training a Nano's register limit stops."""

import torch
import torch.nn.functional as F

NAMES = (
    "mobilenet_v2",
    "efficientnet_b0",
    "convnext_tiny",
    "swin_t",
    "densenet121",
    "deeplabv3_mobilenet_v3_large",
)


class Training:
    def __init__(self, name, batch):
        import torchvision

        torch.manual_seed(0)
        is_dense = name.startswith("deeplab")
        options = {"weights_backbone": None} if is_dense else {}
        self.model = torchvision.models.get_model(name, num_classes=10, **options).cuda().train()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)
        self.images = torch.rand(batch, 3, 224, 224).cuda()
        self.labels = torch.randint(10, (batch, 224, 224) if is_dense else (batch,)).cuda()

    def loss(self):
        out = self.model(self.images)
        return F.cross_entropy(out["out"] if isinstance(out, dict) else out, self.labels)

    def step(self):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()
