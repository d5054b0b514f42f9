"""Deformable-DETR's multi-scale deformable attention, which many detectors have copied."""

from typing import Iterator, List, NamedTuple, Tuple

from torch import Tensor

from .bilinear import Samples
from .registry import in_plain_ops, pieces

_plain = in_plain_ops("MultiScaleDeformableAttention")


def _by_head(tensor: Tensor) -> Tensor:
    """Rearrange (batch, n, heads, ...) to (batch * heads, n, ...)."""
    return tensor.transpose(1, 2).flatten(0, 1).contiguous()


def _by_batch(tensor: Tensor, like: Tensor) -> Tensor:
    """Undo `_by_head`, with the batch size and the number of heads that `like` has."""
    return tensor.view(like.size(0), like.size(2), *tensor.shape[1:]).transpose(1, 2).contiguous()


class _Part(NamedTuple):
    """Some of the queries, at one level of the feature pyramid."""

    where: Tuple[slice, slice, int]  # An index into (batch * heads, queries, levels, ...).
    pixels: slice  # The level's pixels among those of all levels.
    samples: Samples
    size: Tuple[int, int]  # The level's width and height.


def _parts(shapes: Tensor, starts: Tensor, places: Tensor, channels: int) -> Iterator[_Part]:
    """Yield the work in pieces that are small enough to sample at once."""
    images, queries, _, points, _ = places.shape
    for level, ((height, width), start) in enumerate(zip(shapes.tolist(), starts.tolist())):
        if height * width == 0:
            continue
        for some in pieces(queries, images * points * channels):
            x, y = places[:, some, level].flatten(1, 2).unbind(2)
            samples = Samples(y * height - 0.5, x * width - 0.5, height, width)
            pixels = slice(start, start + height * width)
            yield _Part((slice(None), some, level), pixels, samples, (width, height))


@_plain
def ms_deform_attn_forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, step: int
) -> Tensor:
    """Return each query's weighted sum of the values that it samples at its locations."""
    image, places, shares = map(_by_head, (value, locations, weights))
    out = value.new_zeros(len(image), places.size(1), value.size(3))
    for part, pixels, samples, _ in _parts(shapes, starts, places, value.size(3)):
        share = shares[part].unsqueeze(3)
        read = samples.read(image[:, pixels]).view(*share.shape[:3], value.size(3))
        out[part[:2]] += read.mul_(share).sum(2)
    return _by_batch(out, value).flatten(2)


@_plain
def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    gradient: Tensor,
    step: int,
) -> List[Tensor]:
    """Return the gradients of the value, the locations and the weights."""
    image, places, shares = map(_by_head, (value, locations, weights))
    to_image, to_places, to_shares = (
        each.new_zeros(each.shape) for each in (image, places, shares)
    )
    gradient = _by_head(gradient.reshape(*locations.shape[:3], value.size(3)))
    for part, pixels, samples, size in _parts(shapes, starts, places, value.size(3)):
        share = shares[part]
        each = gradient[part[:2]].unsqueeze(2).expand(*share.shape, -1).flatten(1, 2)
        samples.spread(each * share.flatten(1).unsqueeze(2), to_image[:, pixels])
        total, by_y, by_x = (s.view(share.shape) for s in samples.slopes(image[:, pixels], each))
        to_shares[part] = total
        for axis, slope in enumerate((by_x, by_y)):
            to_places[part][..., axis] = slope * share * size[axis]
    return [_by_batch(each, value) for each in (to_image, to_places, to_shares)]
