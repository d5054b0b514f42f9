"""What convolution and pooling share: a window that slides over an image."""

import functools
from typing import Iterator, NamedTuple, Optional, Sequence, Tuple, Union

import torch
from torch import Tensor

from .._compat.tensors import HALVES, KEEPS_WINDOW_PAST_THE_END, is_channels_last, is_subclass

Pair = Tuple[int, ...]  # A number for the rows, and one for the columns.
# A Pair as torch takes it, where one number may be given for both.
Setting = Union[int, Sequence[int]]
# The gradients of an op's input, weight and bias. One that is not wanted is None.
Gradients = Tuple[Optional[Tensor], ...]


def pair(value: Setting) -> Pair:
    """Return the setting as a tuple, in which a single number is given twice."""
    if isinstance(value, int):
        return (value, value)
    values = tuple(map(int, value))
    return values * 2 if len(values) == 1 else values


def is_ordinary(image: Tensor) -> bool:
    """Whether the tensor is a non-empty batch of float images, and of no subclass."""
    shaped = image.dim() == 4 and image.numel() > 0
    return shaped and image.is_floating_point() and not is_subclass(image)


def widened(tensor: Tensor) -> Tensor:
    """Return a half-precision tensor in float32, as CUDA's kernels add it up, and others as is."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def copied_if_strided(tensor: Tensor) -> Tensor:
    """Return a copy of a strided tensor if autograd may save it, and any other tensor as is.

    Old torch's convolutions and norms save such a copy, so the program may change the original.
    """
    return tensor.clone() if torch.is_grad_enabled() and not tensor.is_contiguous() else tensor


def like(result: Tensor, model: Tensor) -> Tensor:
    """Return the result in the model's dtype and, as torch's kernels do, in its memory format."""
    if is_channels_last(model):
        return result.to(model.dtype).contiguous(memory_format=torch.channels_last)
    return result.to(model.dtype).contiguous()


class Window(NamedTuple):
    """How a kernel slides over images of one size."""

    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    before: Pair  # The image's height and width.
    after: Pair  # The result's height and width.

    @staticmethod
    def over(
        image: Tensor,
        kernel: Setting,
        stride: Optional[Setting],
        padding: Setting,
        dilation: Setting = 1,
        ceil: bool = False,
    ) -> Optional["Window"]:
        """Return the window for these settings, or None if they are odd and best left to the op."""
        settings = [pair(each) for each in (kernel, stride or kernel, padding, dilation)]
        if not is_ordinary(image) or any(len(each) != 2 for each in settings):
            return None
        return _window(tuple(image.shape[2:]), tuple(settings), bool(ceil))

    def _reach(self, axis: int) -> int:
        """Return how many pixels one window spans along the axis, with the gaps of its dilation."""
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1

    def padded_size(self) -> Pair:
        """Return the height and width that hold the padded image and every window."""
        ends = [(self.after[axis] - 1) * self.stride[axis] + self._reach(axis) for axis in (0, 1)]
        return tuple(max(end, s + p) for end, s, p in zip(ends, self.before, self.padding))

    def pad(self, image: Tensor, value: float = 0) -> Tensor:
        """Extend the image to `padded_size`. The image itself is returned if it has that size."""
        top, left = self.padding
        height, width = self.padded_size()
        edges = (left, width - left - self.before[1], top, height - top - self.before[0])
        return torch.constant_pad_nd(image, edges, value) if any(edges) else image

    def unpad(self, padded: Tensor) -> Tensor:
        rows = padded.narrow(2, self.padding[0], self.before[0])
        return rows.narrow(3, self.padding[1], self.before[1])

    def patches(self, padded: Tensor) -> Tensor:
        """View every window, as (image, channel, row, column, kernel row, kernel column)."""
        for axis in (0, 1):
            padded = padded.unfold(2 + axis, self._reach(axis), self.stride[axis])
            if padded.size(2 + axis) != self.after[axis]:
                padded = padded.narrow(2 + axis, 0, self.after[axis])
        if self.dilation == (1, 1):
            return padded
        return padded[..., :: self.dilation[0], :: self.dilation[1]]

    def taps(self, padded: Tensor) -> Iterator[Tensor]:
        """Yield, for each place in the kernel, a view of the pixels that it meets."""
        for row in range(self.kernel[0]):
            for column in range(self.kernel[1]):
                starts = (row * self.dilation[0], column * self.dilation[1])
                spans = zip(starts, self.after, self.stride)
                rows, columns = (slice(at, at + (n - 1) * step + 1, step) for at, n, step in spans)
                yield padded[:, :, rows, columns]


@functools.lru_cache(maxsize=256)
def _window(before: Pair, settings: Tuple[Pair, ...], ceil: bool) -> Optional[Window]:
    """Work out `Window.over`'s result, which a substitute and its `accepts` both ask for."""
    after = []
    for size, taps, step, pad, gap in zip(before, *settings):
        room = size + 2 * pad - gap * (taps - 1) - 1
        if min(taps, step, gap) < 1 or min(pad, room) < 0:
            return None
        if ceil:
            room += step - 1
        count = room // step + 1
        if ceil and (count - 1) * step >= size + pad:  # The last window starts past the image.
            if not pad and KEEPS_WINDOW_PAST_THE_END:
                return None
            count -= 1
        after.append(count)
    kernel, stride, padding, dilation = settings
    return Window(kernel, stride, padding, dilation, before, tuple(after))
