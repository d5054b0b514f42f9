"""DCNv2's modulated deformable convolution, as in YOLACT++."""

from typing import Iterator, List, Sequence, Tuple

import torch
from torch import Tensor

from .bilinear import Samples
from .registry import KNOWN_EXTENSIONS, in_plain_ops, pieces

# DCNv2's pooling has no twin. The numbers are how many arguments each function takes.
KNOWN_EXTENSIONS["DCNv2"] = {
    "dcn_v2_psroi_pooling_forward": 11,
    "dcn_v2_psroi_pooling_backward": 13,
}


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
