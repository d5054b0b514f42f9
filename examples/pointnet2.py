"""PointNet++ whose `radius` and `fps` kernels cannot launch, and two ways to rescue it."""

import argparse

import torch
import torch_cluster
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.nn import PointNetConv, global_max_pool

import fallbackguard


def mlp(*widths):
    layers = [(nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()) for a, b in zip(widths, widths[1:])]
    return nn.Sequential(*(layer for group in layers for layer in group))


def group(pos, batch, ratio, r):
    """Pick well-spread centres, and find the points around each."""
    centres = torch_cluster.fps(pos, batch, ratio=ratio)
    row, col = torch_cluster.radius(
        pos, pos[centres], r, batch, batch[centres], max_num_neighbors=64
    )
    return centres, torch.stack([col, row])


class SetAbstraction(nn.Module):
    def __init__(self, ratio, r, net, group):
        super().__init__()
        self.ratio, self.r, self.group = ratio, r, group
        self.conv = PointNetConv(net, add_self_loops=False)

    def forward(self, x, pos, batch):
        centres, edges = self.group(pos, batch, self.ratio, self.r)
        x = self.conv((x, None if x is None else x[centres]), (pos, pos[centres]), edges)
        return x, pos[centres], batch[centres]


class PointNet2(nn.Module):
    def __init__(self, classes=10, group=group):
        super().__init__()
        self.local = SetAbstraction(0.5, 0.2, mlp(3, 64, 64, 128), group)
        self.regional = SetAbstraction(0.25, 0.4, mlp(128 + 3, 128, 128, 256), group)
        self.whole = mlp(256 + 3, 256, 512, 1024)
        self.head = nn.Sequential(
            mlp(1024, 512), nn.Dropout(0.5), mlp(512, 256), nn.Dropout(0.5), nn.Linear(256, classes)
        )

    def forward(self, data):
        x, pos, batch = self.regional(*self.local(None, data.pos, data.batch))
        return self.head(global_max_pool(self.whole(torch.cat([x, pos], 1)), batch))


def make_clouds(device, clouds=10, points=100):
    """Boxes of ten shapes, tight enough that many points have over 64 neighbours."""
    labels = torch.arange(clouds) % 10
    sides = [torch.tensor([0.2 + 0.03 * label, 0.4 - 0.03 * label, 0.25]) for label in range(10)]
    shapes = [Data(pos=torch.rand(points, 3) * sides[y], y=y.view(1)) for y in labels]
    return Batch.from_data_list(shapes).to(device)


def make_model(device, group=group):
    torch.manual_seed(0)
    return PointNet2(group=group).to(device)


def evaluate(model, loader):
    torch.manual_seed(1)  # fps starts from a random point.
    with torch.no_grad():
        return torch.cat([model.eval()(data) for data in loader])


def train_step(model, data):
    torch.manual_seed(1)
    model.train().zero_grad()
    loss = nn.functional.cross_entropy(model(data), data.y)
    loss.backward()
    return loss


def main(clouds=10, points=100):
    device = fallbackguard.testing.device()
    model = make_model(device)
    loader = [make_clouds(device, clouds, points) for _ in range(3)]
    # Where the CPU has to play the GPU, only our substitutes give the answers that a GPU would.
    with fallbackguard.enabled(force=["radius", "fps"] if device.type == "cpu" else []):
        healthy = evaluate(model, loader)
        healthy_loss = train_step(make_model(device), loader[0]).item()
    fallbackguard.reset()

    with fallbackguard.testing.refuse("radius", "fps"):  # A Jetson needs no help with this.
        try:
            evaluate(model, loader)
        except RuntimeError as error:
            print("unguarded:", str(error).strip().splitlines()[-1])

        decorated = evaluate(make_model(device, fallbackguard.guard(group)), loader)
        with fallbackguard.enabled():
            scoped = evaluate(model, loader)
            loss = train_step(make_model(device), loader[0]).item()

    gaps = [(logits - healthy).abs().max().item() for logits in (decorated, scoped)]
    print(f"guard(group): the logits differ from the healthy run's by {gaps[0]}")
    print(f"enabled():    the logits differ from the healthy run's by {gaps[1]}")
    print(f"training:     the loss is {loss:.6f}, and {healthy_loss:.6f} in the healthy run")
    print(fallbackguard.report())
    return max(*gaps, abs(loss - healthy_loss))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clouds", type=int, default=10)
    parser.add_argument("--points", type=int, default=100)
    main(**vars(parser.parse_args()))
