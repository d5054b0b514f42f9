"""torchvision's `nms`."""

import struct

import torch

from .layouts import Run
from .registry import ADAPTERS


@ADAPTERS.of("torchvision::nms")
def _nms(run: Run, boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> torch.Tensor:
    """CUDA drops a box whose overlap is over the threshold in float32.

    The CPU compares with it in float64, and in early versions drops an equal overlap too.
    """
    (bits,) = struct.unpack("I", struct.pack("f", threshold))
    twins = boxes.new_tensor([[0, 0, 1, 1]] * 2, dtype=torch.float32)
    drops_equal = len(run(twins, twins[:, 2].contiguous(), 1.0)) == 1
    return run(boxes, scores, struct.unpack("f", struct.pack("I", bits + drops_equal))[0])
