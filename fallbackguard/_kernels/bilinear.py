"""Reading an image between its pixels, as the deformable kernels do, and the gradients of that."""

from typing import Any, List, Tuple

import torch
from torch import Tensor


class Samples:
    """Places (images, samples) in images of one size. What lies outside an image counts as 0.

    Images are (images, pixels, channels), and what is read is (images, samples, channels).
    """

    def __init__(
        self, y: Tensor, x: Tensor, height: int, width: int, has_edge_slope: bool = False
    ) -> None:
        """With `has_edge_slope` a place at -1 reads as 0, but has a derivative."""
        is_past_start = (y >= -1) & (x >= -1) if has_edge_slope else (y > -1) & (x > -1)
        outside = ~(is_past_start & (y < height) & (x < width))
        y, x = y.masked_fill(outside, -2), x.masked_fill(outside, -2)
        top, left = y.floor(), x.floor()
        down, right = y - top, x - left
        # For each corner: its pixel, whether it is missing, and its weight's two factors and signs.
        self._corners: List[Tuple[Any, ...]] = []
        for row, tall, y_sign in ((top.long(), 1 - down, -1), (top.long() + 1, down, 1)):
            for column, wide, x_sign in ((left.long(), 1 - right, -1), (left.long() + 1, right, 1)):
                missing = (row < 0) | (row >= height) | (column < 0) | (column >= width)
                pixel = (row * width + column).masked_fill_(missing, 0)
                parts = (part.unsqueeze(2) for part in (pixel, missing, tall, wide))
                self._corners.append((*parts, y_sign, x_sign))

    def keep_one_corner(self) -> None:
        """For places that lie on pixels. A weight of 0 would still let a neighbour's NaN in."""
        del self._corners[1:]

    @staticmethod
    def _pick(image: Tensor, pixel: Tensor, missing: Tensor) -> Tensor:
        return image.gather(1, pixel.expand(-1, -1, image.size(2))).masked_fill_(missing, 0)

    def read(self, image: Tensor) -> Tensor:
        total: Any = None
        for pixel, missing, tall, wide, _, _ in self._corners:
            values = self._pick(image, pixel, missing)
            total = (
                values.mul_(tall * wide) if total is None else total.addcmul_(values, tall * wide)
            )
        return total

    def spread(self, gradient: Tensor, image_gradient: Tensor) -> None:
        """Add to the image's gradient what the samples' gradient gives it."""
        for pixel, missing, tall, wide, _, _ in self._corners:
            shares = (gradient * (tall * wide)).masked_fill_(missing, 0)
            image_gradient.scatter_add_(1, pixel.expand_as(shares), shares)

    def slopes(self, image: Tensor, gradient: Tensor) -> List[Tensor]:
        """The sum over channels of gradient times sample, and its derivatives by y and by x."""
        totals: Any = (0, 0, 0)
        for pixel, missing, tall, wide, y_sign, x_sign in self._corners:
            product = torch.sum(self._pick(image, pixel, missing).mul_(gradient), 2, keepdim=True)
            factors = (tall * wide, y_sign * wide, x_sign * tall)
            totals = [total + product * factor for total, factor in zip(totals, factors)]
        return [total.squeeze(2) for total in totals]
