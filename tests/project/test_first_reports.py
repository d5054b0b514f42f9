"""The two ops of the first reports. This file also runs on torch 1.1."""

import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard.testing import refuse

from ..support import REFUSED, RESIZE, assert_same, fallen, image, resize


def unfold(x):
    return F.unfold(x, 2, dilation=2)


@pytest.mark.parametrize("op, fn", [(RESIZE, resize), ("im2col", unfold)])
@pytest.mark.parametrize(
    "wrap", [fallbackguard.guard, fallbackguard.enabled()], ids=["guard", "enabled"]
)
def test_rescued_with_its_gradient(device, op, fn, wrap, log):
    x = image(device, grad=True)

    def run(fn):
        out = fn(x)
        return [out, torch.autograd.grad(out.pow(2).sum(), x)[0]]

    healthy = run(fn)
    with refuse(op):
        with pytest.raises(RuntimeError, match=REFUSED):
            fn(x)
        assert_same(run(wrap(fn)), healthy)
    assert len(log) == 1 and fallen() <= {op, fn.__name__}
    assert fallbackguard.report()[0].bytes_moved == 4 * (x.numel() + healthy[0].numel())
