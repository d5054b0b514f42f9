"""An MXNet program that knows nothing of fallbackguard. Its arguments name the calls to make."""

import sys

import mxnet as mx
import numpy as np

GPU = mx.gpu(0)


def random(*shape):
    return mx.nd.array(np.random.rand(*shape), GPU)


def proposal_inputs(images):
    image_info = mx.nd.array([[600, 1000, 1]] * images, GPU)
    return [random(images, 18, 37, 62), random(images, 36, 37, 62), image_info]


def proposal(**options):
    return mx.nd.contrib.Proposal(*proposal_inputs(1), scales=(8, 16, 32), **options)


def multi_proposal(**options):
    return mx.nd.contrib.MultiProposal(*proposal_inputs(2), scales=(8, 16, 32), **options)


def bound_proposal():
    inputs = map(mx.sym.var, ("scores", "deltas", "image_info"))
    network = mx.sym.contrib.Proposal(*inputs, scales=(8, 16, 32))
    return network.bind(GPU, proposal_inputs(1)).forward()[0]


CALLS = {
    "proposal": proposal,
    "proposal_iou": lambda: proposal(iou_loss=True),
    "multi_proposal": multi_proposal,
    "multi_proposal_iou": lambda: multi_proposal(iou_loss=True),
    "bound_proposal": bound_proposal,
    "col2im": lambda: mx.nd.col2im(random(1, 27, 64), output_size=(10, 10), kernel=(3, 3)),
    "swapaxes": lambda: mx.nd.swapaxes(random(3, 27, 64), 0, 1),  # It launches MapPlanKernel.
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, CALLS[name]().asnumpy().shape)
