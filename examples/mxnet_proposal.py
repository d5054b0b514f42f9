"""Faster R-CNN's region proposals in MXNet, whose kernels are refused on GPUs with few registers.

It needs a CUDA build of MXNet, and no torch. For a script that you would rather not edit, leave out
the `with` line and start it with `fallbackguard run script.py`.
"""

import mxnet as mx
import numpy as np

import fallbackguard

SCALES, RATIOS, STRIDE = (8, 16, 32), (0.5, 1, 2), 16


def propose(gpu, height=600, width=1000):
    """Return the 300 best boxes in an image. Random numbers play the network's outputs."""
    anchors, cells = len(SCALES) * len(RATIOS), (height // STRIDE, width // STRIDE)
    scores = mx.nd.array(np.random.rand(1, 2 * anchors, *cells), gpu)
    deltas = mx.nd.array(np.random.randn(1, 4 * anchors, *cells) / 10, gpu)
    image_info = mx.nd.array([[height, width, 1]], gpu)
    return mx.nd.contrib.Proposal(
        scores, deltas, image_info, scales=SCALES, ratios=RATIOS, feature_stride=STRIDE
    )


if __name__ == "__main__":
    with fallbackguard.enabled():
        boxes = propose(mx.gpu(0)).asnumpy()
    print(len(boxes), "boxes")
    print(fallbackguard.report())
