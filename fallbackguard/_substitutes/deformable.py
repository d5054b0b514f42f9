"""Two extensions that read images at learnt offsets, in plain tensor ops.

DCNv2 is the modulated deformable convolution of YOLACT++. MultiScaleDeformableAttention is
Deformable-DETR's attention, which many detectors have copied.
"""

from typing import Iterator, List, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from .bilinear import Samples
from .registry import KNOWN_EXTENSIONS, in_plain_ops, pieces

# DCNv2's pooling has no substitute. The numbers are how many arguments each function takes.
KNOWN_EXTENSIONS["DCNv2"] = {
    "dcn_v2_psroi_pooling_forward": 11,
    "dcn_v2_psroi_pooling_backward": 13,
}
_attention = in_plain_ops("MultiScaleDeformableAttention")


class _Layer:
    """One call's tensors and settings, arranged for sampling.

    The work goes one image at a time, with its deformable groups where `Samples` has images.
    """

    def __init__(
        self, input: Tensor, weight: Tensor, offset: Tensor, settings: Sequence[int]
    ) -> None:
        self.kernel = settings[0:2]
        self.stride = settings[2:4]
        self.padding = settings[4:6]
        self.dilation = settings[6:8]
        self.groups = settings[8]
        self.taps = self.kernel[0] * self.kernel[1]
        self.size = input.shape[2:]
        # `shape` is the output's height and width.
        self.shape = [
            (size + 2 * pad - gap * (kernel - 1) - 1) // stride + 1
            for size, pad, gap, kernel, stride in zip(
                self.size, self.padding, self.dilation, self.kernel, self.stride
            )
        ]
        wanted = [len(input), 2 * self.groups * self.taps, *self.shape]
        if list(weight.shape[1:]) != [input.size(1), *self.kernel] or list(offset.shape) != wanted:
            raise ValueError(f"the weight does not fit the input, or the offset is not {wanted}")
        self.images = self.by_group(input.flatten(2)).transpose(2, 3).contiguous()
        # The weight becomes (out channels, groups * taps * a group's channels), to match `columns`.
        self.weight = self.by_group(weight.flatten(2)).transpose(2, 3).flatten(1)
        self._offsets = self.by_tap(offset, 2)

    def by_group(self, tensor: Tensor) -> Tensor:
        """Split the channels of (images, channels, ...) into (groups, channels of a group)."""
        count, channels = tensor.shape[:2]
        return tensor.reshape(count, self.groups, channels // self.groups, *tensor.shape[2:])

    def by_tap(self, tensor: Tensor, *more: int) -> Tensor:
        """Reshape offsets or masks to (images, groups, taps, *more, rows, columns)."""
        return tensor.reshape(len(tensor), self.groups, self.taps, *more, *self.shape)

    def parts(self) -> Iterator[Tuple[int, slice]]:
        """Yield the pieces of the work: an image's index, and some rows of its output."""
        for image in range(len(self.images)):
            for rows in pieces(self.shape[0], self.weight.size(1) * self.shape[1]):
                yield image, rows

    def samples(self, image: int, rows: slice, padding: Sequence[int]) -> Samples:
        """Return the places that each tap reads, offsets included, for these output rows."""
        places = []
        for axis, some in enumerate((rows, slice(None))):
            tap = torch.arange(self.taps, device=self.images.device)
            tap = tap % self.kernel[1] if axis else tap // self.kernel[1]
            start = torch.arange(self.shape[axis], device=tap.device)[some] * self.stride[axis]
            whole = tap.unsqueeze(1) * self.dilation[axis] + start - padding[axis]
            whole = whole.unsqueeze(2 - axis)
            offsets = self._offsets[image, :, :, axis, rows]
            places.append((whole.to(offsets.dtype) + offsets).flatten(1))
        return Samples(places[0], places[1], self.size[0], self.size[1])

    def columns(self, samples: Tensor) -> Tensor:
        """Rearrange (groups, taps * places, channels) to (groups * taps * channels, places)."""
        by_tap = samples.view(self.groups, self.taps, -1, samples.size(2))
        return by_tap.transpose(2, 3).flatten(0, 2)


@in_plain_ops("DCNv2", arguments=14)
def dcn_v2_forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *settings: int
) -> Tensor:
    """Convolve the input, read at the offsets and scaled by the mask, with the weight."""
    layer = _Layer(input, weight, offset, settings)
    masks = layer.by_tap(mask)
    out = input.new_empty((len(input), len(weight), *layer.shape))
    for image, rows in layer.parts():
        read = layer.samples(image, rows, layer.padding).read(layer.images[image])
        columns = layer.columns(read.mul_(masks[image, :, :, rows].flatten(1).unsqueeze(2)))
        piece = torch.addmm(bias.unsqueeze(1), layer.weight, columns)
        out[image, :, rows] = piece.view(len(weight), -1, layer.shape[1])
    return out


@in_plain_ops("DCNv2", arguments=15)
def dcn_v2_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    gradient: Tensor,
    *settings: int,
) -> List[Tensor]:
    """Return the gradients of the input, the offset, the mask, the weight and the bias."""
    layer = _Layer(input, weight, offset, settings)
    masks = layer.by_tap(mask)
    channels = layer.images.size(3)
    to_images, to_weight, to_offset, to_mask = (
        each.new_zeros(each.shape) for each in (layer.images, layer.weight, offset, mask)
    )
    for image, rows in layer.parts():
        samples = layer.samples(image, rows, layer.padding)
        share = masks[image, :, :, rows]
        scale = share.flatten(1).unsqueeze(2)
        given = gradient[image, :, rows].flatten(1)
        to_weight.addmm_(given, layer.columns(samples.read(layer.images[image]).mul_(scale)).t())
        to_columns = layer.weight.t().mm(given).view(layer.groups, layer.taps, channels, -1)
        to_samples = to_columns.transpose(2, 3).flatten(1, 2)
        total, *slopes = (
            s.view(share.shape) for s in samples.slopes(layer.images[image], to_samples)
        )
        layer.by_tap(to_mask)[image, :, :, rows] = total
        for axis, slope in enumerate(slopes):
            layer.by_tap(to_offset, 2)[image, :, :, axis, rows] = slope * share
        # For the input's gradient, DCNv2 passes its kernel the rows' padding for the columns' too.
        if layer.padding[0] != layer.padding[1]:
            samples = layer.samples(image, rows, [layer.padding[0]] * 2)
        samples.spread(to_samples * scale, to_images[image])
    to_input = to_images.transpose(2, 3).contiguous().view(input.shape)
    to_weight = to_weight.view(len(weight), layer.groups, layer.taps, channels).transpose(2, 3)
    to_weight = to_weight.contiguous().view(weight.shape)
    return [to_input, to_offset, to_mask, to_weight, gradient.sum((0, 2, 3))]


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


@_attention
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


@_attention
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
