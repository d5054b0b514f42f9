"""Each error's cure is taken from its message and applied."""

import ast
import re

import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from ..support import REFUSED, assert_same, image, in_a_rerun, needs_torch


def forced_by(error):
    return ast.literal_eval(re.search(r"force=(\[.*?\])", str(error)).group(1))


def gradient(fn, x):
    return torch.autograd.grad(fn(x).pow(2).sum(), x)


@pytest.mark.parametrize("op", ["softmax", "avg_pool2d_backward"])
def test_the_force_list_in_strict_s_error_works(device, op):
    def run():
        return gradient(lambda x: F.avg_pool2d(x.softmax(1), 2), x)

    x = image(device, grad=True)
    healthy = run()
    with refuse(op):
        with pytest.raises(FallbackError) as caught, enabled(strict=True):
            run()
        with enabled(strict=True, force=forced_by(caught.value)):
            assert_same(run(), healthy)


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        if not in_a_rerun():
            raise RuntimeError(f"CUDA error: {REFUSED}")
        return gradient * 3


def test_the_cure_for_a_custom_function_names_it_and_works(device):
    x = image(device, grad=True)
    with pytest.raises(FallbackError, match=r"Triple\.backward") as caught, enabled():
        gradient(Triple.apply, x)
    assert [failure.calls for failure in fallbackguard.report().failures] == [1]
    cured = eval(re.search(r"Call (\S+) in place of Triple.apply", str(caught.value)).group(1))
    assert_same(gradient(cured, x), [x * 18])


def test_force_cures_a_substitute_that_cannot_replace_the_backward_pass(device):
    weight, x = image(device, grad=True), image(device, grad=True)

    def fn(x):
        return Triple.apply(x * weight)

    def guarded(**options):
        return guard(fn, gpu=lambda x: x * weight * 3, **options)

    with pytest.raises(FallbackError, match="force=True"):
        gradient(guarded(), x)
    assert_same(gradient(guarded(force=True), x), [x * weight * weight * 18])


@needs_torch(torch.nn, "attention")
def test_a_pinned_attention_backend_does_not_block_the_rerun(device):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    x = image(device)
    healthy = F.scaled_dot_product_attention(x, x, x)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        with enabled(force=["scaled_dot_product_attention"]):
            assert_same(F.scaled_dot_product_attention(x, x, x), healthy)
        assert not torch.backends.cuda.math_sdp_enabled()
