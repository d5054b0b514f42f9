"""What convolution and pooling share: a window that slides over an image."""

from typing import Any, Iterator, NamedTuple, Optional, Tuple

import torch
from torch import Tensor

from .._compat.tensors import HALVES, is_channels_last, is_subclass

Pair = Tuple[int, ...]


def pair(value: Any) -> Pair:
    values = (value,) if isinstance(value, int) else tuple(map(int, value))
    return values * 2 if len(values) == 1 else values


def is_ordinary(image: Tensor) -> bool:
    shaped = image.dim() == 4 and image.numel() > 0
    return shaped and image.is_floating_point() and not is_subclass(image)


def widened(tensor: Tensor) -> Tensor:
    """CUDA's kernels add up half precision in float32."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def like(result: Tensor, model: Tensor) -> Tensor:
    """With the model's dtype and, as torch's kernels answer, its memory format."""
    if is_channels_last(model):
        return result.to(model.dtype).contiguous(memory_format=torch.channels_last)
    return result.to(model.dtype).contiguous()


class Window(NamedTuple):
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    before: Pair  # The image's height and width.
    after: Pair  # The result's.

    @staticmethod
    def over(
        image: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any = 1, ceil: bool = False
    ) -> Optional["Window"]:
        """None for anything odd, about which the op itself has its say."""
        settings = [pair(each) for each in (kernel, stride or kernel, padding, dilation)]
        if not is_ordinary(image) or any(len(each) != 2 for each in settings):
            return None
        after = []
        for size, taps, step, pad, gap in zip(image.shape[2:], *settings):
            room = size + 2 * pad - gap * (taps - 1) - 1
            if min(taps, step, gap) < 1 or min(pad, room) < 0:
                return None
            count = (room + (step - 1) * ceil) // step + 1
            is_all_outside = ceil and (count - 1) * step >= size + pad
            if is_all_outside and not pad:  # Old torch keeps that last window, and new torch not.
                return None
            after.append(count - is_all_outside)
        kernel, stride, padding, dilation = settings
        return Window(kernel, stride, padding, dilation, tuple(image.shape[2:]), tuple(after))

    def _reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1

    def padded_size(self) -> Pair:
        """It holds the image and every window."""
        ends = [(self.after[axis] - 1) * self.stride[axis] + self._reach(axis) for axis in (0, 1)]
        return tuple(max(end, s + p) for end, s, p in zip(ends, self.before, self.padding))

    def pad(self, image: Tensor, value: float = 0) -> Tensor:
        (top, left), (height, width) = self.padding, self.padded_size()
        edges = (left, width - left - self.before[1], top, height - top - self.before[0])
        return torch.constant_pad_nd(image, edges, value) if any(edges) else image

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.narrow(2, self.padding[0], self.before[0]).narrow(
            3, self.padding[1], self.before[1]
        )

    def patches(self, padded: Tensor) -> Tensor:
        """A view, as (image, channel, row, column, kernel row, kernel column)."""
        for axis in (0, 1):
            padded = padded.unfold(2 + axis, self._reach(axis), self.stride[axis])
            if padded.size(2 + axis) != self.after[axis]:
                padded = padded.narrow(2 + axis, 0, self.after[axis])
        if self.dilation == (1, 1):
            return padded
        return padded[..., :: self.dilation[0], :: self.dilation[1]]

    def taps(self, padded: Tensor) -> Iterator[Tensor]:
        """For each place in the kernel, a view of what it meets at each place of the result."""
        for row in range(self.kernel[0]):
            for column in range(self.kernel[1]):
                starts = (row * self.dilation[0], column * self.dilation[1])
                spans = zip(starts, self.after, self.stride)
                rows, columns = (slice(at, at + (n - 1) * step + 1, step) for at, n, step in spans)
                yield padded[:, :, rows, columns]
