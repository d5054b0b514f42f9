"""More calls for the Nano's rule: sizes that reach the largest block, and other ops."""

import torch
import torch.nn.functional as F
import torchvision

from .cases import CASES, ROW, TABLE, batch_norm, indices, padding, resizing

BIG, DEEP = (2, 64, 40, 40), (2, 4, 8, 40, 40)
# Frames, sequences and labels. Each fills other blocks of CTC loss's.
CTC_SIZES = [(26, 32, 10), (26, 16, 10), (100, 8, 10), (26, 16, 16), (300, 4, 100), (300, 8, 100)]


def last(x):
    return x.permute(0, 3, 1, 2)  # Channels last, with no copy.


def depthwise(size, stride, *image):
    convolve = F.conv1d if len(image) == 1 else F.conv2d
    weight = (4, 1, *[size] * len(image))
    return lambda x, w: convolve(x, w, stride=stride, groups=4), (2, 4, *image), weight


def ctc_case(frames, batch, labels):
    def loss(x, y):
        return F.ctc_loss(x, y, [frames] * batch, [labels] * batch, reduction="none")

    return loss, (frames, batch, 37), torch.arange(batch * labels).view(batch, -1).fmod(36) + 1


def roi(name, *options):
    def run(x, rois):
        return getattr(torchvision.ops, name)(x, rois, *options)

    return run, (1, 18, 40, 40), torch.tensor([[0.0, 1, 1, 20, 20]] * 40)


def deform(x, offset, weight):
    return torchvision.ops.deform_conv2d(x, offset, weight)


def nms(boxes, scores):
    return torchvision.ops.nms(boxes, scores, 0.5)


ALL_CASES = {
    **CASES,
    "conv2d depthwise big": (lambda x, w: F.conv2d(x, w, groups=8), (32, 8, 20, 20), (8, 1, 3, 3)),
    "conv2d depthwise 5x5": (lambda x, w: F.conv2d(x, w, groups=4), (2, 4, 9, 9), (4, 1, 5, 5)),
    "conv2d depthwise stride": (lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 64), BIG, (64, 1, 3, 3)),
    "conv3d depthwise": (lambda x, w: F.conv3d(x, w, groups=4), DEEP, (4, 1, 3, 3, 3)),
    "conv1d depthwise of fixed input": (
        lambda x, w: F.conv1d(x, w, groups=4),
        torch.rand(ROW),
        (4, 1, 3),
    ),
    "max_pool2d big": (lambda x: F.max_pool2d(x, 3, 2), BIG),
    "max_pool2d last": (lambda x: F.max_pool2d(last(x), 3, 2), BIG),
    "avg_pool2d last": (lambda x: F.avg_pool2d(last(x), 2), BIG),
    "avg_pool3d stride 1": (lambda x: F.avg_pool3d(x, 2, 1), DEEP),
    "adaptive_avg_pool2d last": (lambda x: F.adaptive_avg_pool2d(last(x), 7), BIG),
    "adaptive_avg_pool3d big": (lambda x: F.adaptive_avg_pool3d(x, 7), DEEP),
    "bilinear2d last": (lambda x: F.interpolate(last(x), None, 2.0, "bilinear", False), BIG),
    "nearest2d last": (lambda x: F.interpolate(last(x), None, 2.0), BIG),
    "batch_norm last": (lambda x: F.batch_norm(last(x), None, None, training=True), BIG),
    "batch_norm 1d": batch_norm(True, (4000, 4)),
    "pad reflect 2d big": padding("reflect", BIG),
    "pad replicate 2d big": padding("replicate", BIG),
    **{f"{mode} big": resizing(mode, BIG) for mode in ("nearest", "bilinear", "bicubic")},
    "softmax 1000": (lambda x: x.softmax(1), (8, 1000)),
    "softmax 2000": (lambda x: x.softmax(1), (8, 2000)),
    "softmax channels": (lambda x: x.softmax(1), (2, 150, 4, 4)),
    "log_softmax channels": (lambda x: x.log_softmax(1), (2, 150, 4, 4)),
    "sort 1000": (lambda x: x.sort(1), (2, 1000)),
    "sort 500": (lambda x: x.sort(1), (2, 500)),
    "sort 1d": (lambda x: x.sort(0), (20000,)),
    "topk 1000": (lambda x: x.topk(1000), (2, 3000)),
    "median": (lambda x: x.median(1), (2, 3000)),
    "mode": (lambda x: x.mode(1), (2, 2000)),
    "mode 1000": (lambda x: x.mode(1), (2, 1000)),
    "max big": (lambda x: x.max(1), BIG),
    "max last": (lambda x: x.max(3), BIG),
    "var outer": (lambda x: x.var(0), (600, 600)),
    "std all": (torch.std, BIG),
    "cumprod last": (lambda x: x.cumprod(1), (4, 3000)),
    "unique": (torch.unique, indices(40, 4000)),
    "bincount": (torch.bincount, indices(40, 4000)),
    "multinomial": (lambda x: x.multinomial(1), torch.eye(2, 3000)),
    "multinomial many": (lambda x: x.multinomial(9, True), torch.rand(2, 3000)),
    "dropout": (F.dropout, BIG),
    "rrelu": (lambda x: F.rrelu(x, training=True), BIG),
    "index_put": (lambda x, i, y: x.index_put((i,), y, True), TABLE, indices(40, 30), (30, 8)),
    "scatter": (lambda x, i, y: x.scatter(0, i, y), TABLE, indices(40, 5, 8), (5, 8)),
    "gather 4d": (lambda x, i: x.gather(1, i), BIG, indices(64, 2, 3, 40, 40)),
    "cat 4d": (lambda a, b: torch.cat([a, b], 1), BIG, BIG),
    "tril batched": (torch.tril, BIG),
    "repeat_interleave": (lambda x, n: x.repeat_interleave(n, 0), TABLE, indices(3, 40)),
    "embedding_bag mean": (lambda w, i: F.embedding_bag(i, w), TABLE, indices(40, 30, 5)),
    "embedding max_norm": (
        lambda w, i: F.embedding(i, w, max_norm=1),
        torch.rand(TABLE),
        indices(40, 30),
    ),
    "dist 3": (lambda a, b: torch.dist(a, b, 3), TABLE, TABLE),
    **{f"ctc_loss {sizes}": ctc_case(*sizes) for sizes in CTC_SIZES},
    "avg_pool2d no pad": (lambda x: F.avg_pool2d(x, 3, 1, 1, False, False), BIG),
    "avg_pool3d overlapping": (lambda x: F.avg_pool3d(x, 3, 2), DEEP),
    "cummax last": (lambda x: x.cummax(1), (4, 3000)),
    "binomial": (lambda n, p: torch.binomial(n, p), torch.full(TABLE, 9.0), torch.rand(TABLE)),
    "poisson": (torch.poisson, torch.rand(TABLE)),
    "gamma": (torch._standard_gamma, TABLE),
    "nms": (nms, torch.rand(300, 4), torch.rand(300)),
    **{name: roi(name, 3) for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")},
    "deform_conv2d": (deform, (1, 4, 10, 10), (1, 18, 8, 8), (4, 4, 3, 3)),
}
for size in (1, 3, 5):
    for stride in (1, 2, 3):
        ALL_CASES[f"conv1d depthwise {size}/{stride}"] = depthwise(size, stride, 12)
        ALL_CASES[f"conv2d depthwise {size}/{stride}"] = depthwise(size, stride, 12, 12)
for p in (0.5, 1, 2, 3, float("inf")):
    ALL_CASES[f"pdist p={p}"] = (lambda x, p=p: torch.pdist(x, p), (20, 8))
    ALL_CASES[f"cdist p={p}"] = (lambda a, b, p=p: torch.cdist(a, b, p), (20, 8), (10, 8))
