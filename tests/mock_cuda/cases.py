"""Calls of one op each. The mock's kernels do nothing, so a second op would only see garbage."""

import torch
import torch.nn.functional as F

IMAGE, VOLUME, ROW, TABLE = (2, 4, 8, 8), (2, 2, 4, 6, 6), (2, 4, 12), (40, 8)


def indices(bound, *shape):
    return (torch.arange(torch.Size(shape).numel()) * 7 % bound).view(shape)


def resizing(mode, shape):
    corners = None if mode == "nearest" else False
    return lambda x: F.interpolate(x, None, 2.0, mode, corners), shape


def padding(mode, shape):
    return lambda x: F.pad(x, (1, 2) * (len(shape) - 2), mode), shape


def unpooling(pool, unpool, shape):
    values, places = pool(torch.rand(shape), 2, return_indices=True)
    return lambda x, places: unpool(x, places, 2), values.shape, places


def fractional(name, shape):
    dims = len(shape) - 2
    samples = torch.rand(*shape[:2], dims)
    pool = getattr(torch._C._nn, name)
    return lambda x, samples: pool(x, (2,) * dims, (3,) * dims, samples)[0], shape, samples


def batch_norm(training, shape):
    def run(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias, training)

    return run, shape, (4,), (4,), torch.zeros(4), torch.ones(4)


def grid(shape, *grid_shape):
    return lambda x, grid: F.grid_sample(x, grid, align_corners=False), shape, grid_shape


def cell(op, gates, *state):
    def run(x, ih, hh, *hidden):
        result = op(x, hidden if len(hidden) > 1 else hidden[0], ih, hh)
        return result[0] if isinstance(result, tuple) else result

    return (run, (3, 5), (4 * gates, 5), (4 * gates, 4), *state)


# Each is a function and its arguments. A shape stands for random values that need a gradient.
CASES = {
    "conv1d": (F.conv1d, ROW, (3, 4, 3), (3,)),
    "conv2d": (F.conv2d, IMAGE, (3, 4, 3, 3), (3,)),
    "conv2d dilated": (lambda x, w: F.conv2d(x, w, dilation=2), IMAGE, (3, 4, 3, 3)),
    "conv2d grouped": (lambda x, w: F.conv2d(x, w, groups=2), IMAGE, (4, 2, 3, 3)),
    "conv2d depthwise": (lambda x, w, b: F.conv2d(x, w, b, groups=4), IMAGE, (4, 1, 3, 3), (4,)),
    "conv3d": (F.conv3d, VOLUME, (3, 2, 2, 2, 2), (3,)),
    "conv3d dilated": (lambda x, w: F.conv3d(x, w, dilation=2), VOLUME, (3, 2, 2, 2, 2)),
    "conv_transpose1d": (F.conv_transpose1d, ROW, (4, 3, 3)),
    "conv_transpose2d": (F.conv_transpose2d, IMAGE, (4, 3, 3, 3), (3,)),
    "conv_transpose3d": (F.conv_transpose3d, VOLUME, (2, 3, 2, 2, 2)),
    "unfold": (lambda x: F.unfold(x, 3), IMAGE),
    "fold": (lambda x: F.fold(x, (4, 5), 2), ROW),
    "max_pool1d": (lambda x: F.max_pool1d(x, 2), ROW),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), IMAGE),
    "max_pool2d with indices": (lambda x: F.max_pool2d(x, 2, return_indices=True), IMAGE),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2), VOLUME),
    "avg_pool1d": (lambda x: F.avg_pool1d(x, 2), ROW),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2), IMAGE),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 2), VOLUME),
    "adaptive_avg_pool1d": (lambda x: F.adaptive_avg_pool1d(x, 5), ROW),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 3), IMAGE),
    "adaptive_avg_pool3d": (lambda x: F.adaptive_avg_pool3d(x, 3), VOLUME),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, 3), IMAGE),
    "adaptive_max_pool3d": (lambda x: F.adaptive_max_pool3d(x, 3), VOLUME),
    "fractional_max_pool2d": fractional("fractional_max_pool2d", IMAGE),
    "fractional_max_pool3d": fractional("fractional_max_pool3d", (2, 2, 6, 6, 6)),
    "max_unpool2d": unpooling(F.max_pool2d, F.max_unpool2d, IMAGE),
    "max_unpool3d": unpooling(F.max_pool3d, F.max_unpool3d, VOLUME),
    "nearest1d": resizing("nearest", ROW),
    "nearest2d": resizing("nearest", IMAGE),
    "nearest3d": resizing("nearest", VOLUME),
    "linear1d": resizing("linear", ROW),
    "bilinear2d": resizing("bilinear", IMAGE),
    "bicubic2d": resizing("bicubic", IMAGE),
    "trilinear3d": resizing("trilinear", VOLUME),
    "grid_sample 2d": grid(IMAGE, 2, 5, 5, 2),
    "grid_sample 3d": grid(VOLUME, 2, 3, 3, 3, 3),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
    "pad constant": padding("constant", IMAGE),
    "pad reflect 1d": padding("reflect", ROW),
    "pad reflect 2d": padding("reflect", IMAGE),
    "pad replicate 1d": padding("replicate", ROW),
    "pad replicate 2d": padding("replicate", IMAGE),
    "pad replicate 3d": padding("replicate", VOLUME),
    "batch_norm training": batch_norm(True, IMAGE),
    "batch_norm evaluation": batch_norm(False, IMAGE),
    "batch_norm large": batch_norm(True, (8, 4, 40, 40)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (8,), w, b), TABLE, (8,), (8,)),
    "layer_norm large": (lambda x, w, b: F.layer_norm(x, (64,), w, b), (600, 64), (64,), (64,)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "group_norm large": (lambda x, w, b: F.group_norm(x, 2, w, b), (600, 4, 2, 2), (4,), (4,)),
    "instance_norm": (F.instance_norm, IMAGE),
    "weight_norm": (lambda v, g: torch._weight_norm(v, g, 0), TABLE, (40, 1)),
    "weight_norm last": (lambda v, g: torch._weight_norm(v, g, 1), TABLE, (1, 8)),
    "renorm": (lambda x: x.renorm(2, 0, 1), TABLE),
    "softmax": (lambda x: x.softmax(1), TABLE),
    "softmax wide": (lambda x: x.softmax(1), (2, 20000)),
    "softmax spatial": (lambda x: x.softmax(1), (2, 4, 40, 40)),
    "log_softmax wide": (lambda x: x.log_softmax(1), (2, 20000)),
    "log_softmax spatial": (lambda x: x.log_softmax(1), (2, 4, 40, 40)),
    "prelu": (F.prelu, IMAGE, (4,)),
    "prelu shared": (F.prelu, IMAGE, (1,)),
    "relu": (F.relu, TABLE),
    "gelu": (F.gelu, TABLE),
    "glu": (F.glu, TABLE),
    "softplus": (F.softplus, TABLE),
    "logsigmoid": (F.logsigmoid, TABLE),
    "sigmoid": (torch.sigmoid, TABLE),
    "mul": (torch.mul, TABLE, TABLE),
    "add broadcast": (torch.add, TABLE, (8,)),
    "add_": (lambda x, y: x.add_(y), torch.rand(TABLE), torch.rand(TABLE)),
    "half": (lambda x: x.half(), TABLE),
    "where": (torch.where, torch.rand(TABLE) > 0.5, TABLE, TABLE),
    "masked_fill": (lambda x, mask: x.masked_fill(mask, 2), TABLE, torch.rand(TABLE) > 0.5),
    "sum": (lambda x: x.sum(0), TABLE),
    "mean": (torch.mean, TABLE),
    "var": (lambda x: x.var(1), TABLE),
    "prod": (lambda x: x.prod(1), TABLE),
    "max": (lambda x: x.max(1), TABLE),
    "min": (lambda x: x.min(0), TABLE),
    "argmax": (lambda x: x.argmax(1), TABLE),
    "cumsum": (lambda x: x.cumsum(0), TABLE),
    "cumsum last": (lambda x: x.cumsum(1), TABLE),
    "topk": (lambda x: x.topk(5), (2, 3000)),
    "kthvalue": (lambda x: x.kthvalue(5), (2, 3000)),
    "sort": (lambda x: x.sort(1), (2, 2000)),
    "sort large": (lambda x: x.sort(1), (8, 5000)),
    "cumsum long": (lambda x: x.cumsum(0), (20000,)),
    "nonzero": (torch.nonzero, torch.rand(3000) > 0.5),
    "batch_norm_stats": (lambda x: torch.batch_norm_stats(x, 1e-5), torch.rand(IMAGE)),
    "index_add_": (
        lambda x, index, y: x.clone().index_add_(0, index, y),
        TABLE,
        indices(40, 30),
        (30, 8),
    ),
    "masked_scatter": (torch.masked_scatter, TABLE, torch.rand(TABLE) > 0.5, TABLE),
    "histc": (lambda x: x.histc(5, 0, 1), torch.rand(3000)),
    "flip": (lambda x: x.flip(0), TABLE),
    "flip several": (lambda x: x.flip(1, 2), IMAGE),
    "roll": (lambda x: x.roll(3, 0), TABLE),
    "rot90": (lambda x: x.rot90(1, (2, 3)), IMAGE),
    "triu": (torch.triu, TABLE),
    "diag": (torch.diag, (9,)),
    "cross": (lambda a, b: a.cross(b, 1), (40, 3), (40, 3)),
    "cat": (lambda a, b: torch.cat([a, b]), TABLE, TABLE),
    "repeat": (lambda x: x.repeat(2, 2), TABLE),
    "index": (lambda x, index: x[index], TABLE, indices(40, 30)),
    "index_select": (lambda x, index: x.index_select(0, index), TABLE, indices(40, 30)),
    "index_select few": (lambda x, index: x.index_select(0, index), TABLE, indices(40, 4)),
    "index_add": (lambda x, index, y: x.index_add(0, index, y), TABLE, indices(40, 30), (30, 8)),
    "index_copy": (lambda x, index, y: x.index_copy(0, index, y), TABLE, indices(40, 30), (30, 8)),
    "index_fill": (lambda x, index: x.index_fill(0, index, 2), TABLE, indices(40, 30)),
    "gather": (lambda x, index: x.gather(0, index), TABLE, indices(40, 5, 8)),
    "scatter_add": (lambda x, i, y: x.scatter_add(0, i, y), TABLE, indices(40, 5, 8), (5, 8)),
    "embedding": (lambda w, index: F.embedding(index, w), TABLE, indices(40, 30)),
    "embedding many": (lambda w, index: F.embedding(index, w), TABLE, indices(40, 4000)),
    "embedding_bag": (
        lambda w, index, offsets: F.embedding_bag(index, w, offsets, mode="max"),
        TABLE,
        indices(40, 30),
        torch.tensor([0, 10]),
    ),
    "nll_loss": (F.nll_loss, TABLE, indices(8, 40)),
    "nll_loss each": (lambda x, y: F.nll_loss(x, y, reduction="none"), TABLE, indices(8, 40)),
    "nll_loss2d": (F.nll_loss, IMAGE, indices(4, 2, 8, 8)),
    "nll_loss2d each": (
        lambda x, y: F.nll_loss(x, y, reduction="none"),
        IMAGE,
        indices(4, 2, 8, 8),
    ),
    "mse_loss": (F.mse_loss, TABLE, torch.rand(TABLE)),
    "smooth_l1_loss": (F.smooth_l1_loss, TABLE, torch.rand(TABLE)),
    "binary_cross_entropy": (F.binary_cross_entropy, TABLE, torch.rand(TABLE)),
    "multi_margin_loss": (F.multi_margin_loss, TABLE, indices(8, 40)),
    "multilabel_margin_loss": (F.multilabel_margin_loss, TABLE, indices(8, 40, 8) - 1),
    "ctc_loss": (
        lambda x, y: F.ctc_loss(x, y, [700, 700], [300, 300], reduction="none"),
        (700, 2, 5),
        indices(4, 2, 300) + 1,
    ),
    "kl_div": (lambda x, y: F.kl_div(x, y, reduction="none"), TABLE, torch.rand(TABLE)),
    "soft_margin_loss": (F.soft_margin_loss, TABLE, torch.rand(TABLE)),
    "take": (torch.take, TABLE, indices(320, 3000)),
    "cumprod": (lambda x: x.cumprod(0), (4, 3000)),
    "trace": (torch.trace, (9, 9)),
    "norm": (lambda x: torch.norm(x, 2, 1), TABLE),
    "affine_grid": (lambda x: F.affine_grid(x, IMAGE, False), (2, 2, 3)),
    "cdist": (lambda a, b: torch.cdist(a, b, 1), (20, 8), (10, 8)),
    "pdist": (torch.pdist, (20, 8)),
    "mm": (torch.mm, TABLE, (8, 5)),
    "lstm_cell": cell(torch.lstm_cell, 4, (3, 4), (3, 4)),
    "gru_cell": cell(torch.gru_cell, 3, (3, 4)),
}
if hasattr(torch, "cummax"):
    CASES["cummax"] = (lambda x: x.cummax(0), TABLE)
    CASES["searchsorted"] = (torch.searchsorted, torch.arange(9.0) / 9, torch.rand(3000))
if hasattr(torch._C._nn, "cross_entropy_loss"):
    CASES["cross_entropy"] = (F.cross_entropy, IMAGE, indices(4, 2, 8, 8))
NO_CPU_KERNEL = {"batch_norm_stats"}
