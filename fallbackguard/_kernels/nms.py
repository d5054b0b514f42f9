"""The adapter for torchvision's `nms`."""

import struct

import torch

from .layouts import Run
from .registry import cpu_correction


@cpu_correction("torchvision::nms")
def _nms(
    run: Run[torch.Tensor], boxes: torch.Tensor, scores: torch.Tensor, threshold: float
) -> torch.Tensor:
    """Drop only the boxes whose overlap is over the threshold in float32, as CUDA does.

    The CPU compares with the threshold in float64, and in early versions drops an equal overlap.
    """
    (bits,) = struct.unpack("I", struct.pack("f", threshold))
    same_boxes = boxes.new_tensor([[0, 0, 1, 1]] * 2, dtype=torch.float32)
    drops_equal = len(run(same_boxes, same_boxes[:, 2].contiguous(), 1.0)) == 1
    if drops_equal:
        bits += 1  # The threshold becomes the next float32.
    (rounded,) = struct.unpack("f", struct.pack("I", bits))
    return run(boxes, scores, rounded)
