"""Reading an image between its pixels, as the deformable kernels do, and the gradients of that."""

from typing import List, NamedTuple, Optional

import torch
from torch import Tensor


class _Corner(NamedTuple):
    """One of the four pixels around each place. Each tensor is (images, samples, 1)."""

    pixel: Tensor
    missing: Tensor  # True where the pixel lies outside the image.
    y_weight: Tensor  # The pixel's weight is y_weight * x_weight.
    x_weight: Tensor
    y_sign: int  # The derivative of y_weight by y.
    x_sign: int


class Samples:
    """Places (images, samples) in images of one size. What lies outside an image counts as 0.

    Images are (images, pixels, channels), and what is read is (images, samples, channels).
    """

    def __init__(
        self, y: Tensor, x: Tensor, height: int, width: int, has_edge_slope: bool = False
    ) -> None:
        """Find each place's corners. With `has_edge_slope`, a place at -1 has a derivative."""
        if has_edge_slope:
            is_past_start = (y >= -1) & (x >= -1)
        else:
            is_past_start = (y > -1) & (x > -1)
        outside = ~(is_past_start & (y < height) & (x < width))
        y, x = y.masked_fill(outside, -2), x.masked_fill(outside, -2)
        top, left = y.floor(), x.floor()
        down, right = y - top, x - left
        self._corners: List[_Corner] = []
        for row, tall, y_sign in ((top.long(), 1 - down, -1), (top.long() + 1, down, 1)):
            for column, wide, x_sign in ((left.long(), 1 - right, -1), (left.long() + 1, right, 1)):
                missing = (row < 0) | (row >= height) | (column < 0) | (column >= width)
                pixel = (row * width + column).masked_fill_(missing, 0)
                corner = _Corner(
                    pixel.unsqueeze(2),
                    missing.unsqueeze(2),
                    tall.unsqueeze(2),
                    wide.unsqueeze(2),
                    y_sign,
                    x_sign,
                )
                self._corners.append(corner)

    def keep_one_corner(self) -> None:
        """Drop all corners but the first, for places that lie on pixels.

        A weight of 0 would still let a neighbour's NaN in.
        """
        del self._corners[1:]

    @staticmethod
    def _pick(image: Tensor, pixel: Tensor, missing: Tensor) -> Tensor:
        return image.gather(1, pixel.expand(-1, -1, image.size(2))).masked_fill_(missing, 0)

    def read(self, image: Tensor) -> Tensor:
        """Return the image's interpolated value at each place."""
        total: Optional[Tensor] = None
        for corner in self._corners:
            values = self._pick(image, corner.pixel, corner.missing)
            weight = corner.y_weight * corner.x_weight
            if total is None:
                total = values.mul_(weight)
            else:
                total.addcmul_(values, weight)
        assert total is not None
        return total

    def spread(self, gradient: Tensor, image_gradient: Tensor) -> None:
        """Add to the image's gradient what the samples' gradient gives it."""
        for corner in self._corners:
            shares = gradient * (corner.y_weight * corner.x_weight)
            shares.masked_fill_(corner.missing, 0)
            image_gradient.scatter_add_(1, corner.pixel.expand_as(shares), shares)

    def slopes(self, image: Tensor, gradient: Tensor) -> List[Tensor]:
        """Return the sum over channels of gradient times sample, and its slopes by y and by x."""
        totals: List[Tensor] = []
        for pixel, missing, y_weight, x_weight, y_sign, x_sign in self._corners:
            product = torch.sum(self._pick(image, pixel, missing).mul_(gradient), 2, keepdim=True)
            factors = (y_weight * x_weight, y_sign * x_weight, x_sign * y_weight)
            if totals:
                totals = [total + product * factor for total, factor in zip(totals, factors)]
            else:  # Adding 0 turns -0.0 into 0.0, as the kernels' sums do.
                totals = [0 + product * factor for factor in factors]
        return [total.squeeze(2) for total in totals]
