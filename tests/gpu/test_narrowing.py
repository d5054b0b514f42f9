"""Narrowing's values, on a real GPU. The conformance run adds torch's own samples."""

import pytest
import torch

import fallbackguard
from fallbackguard import enabled

from ..narrowed_calls import CALLS, both_passes
from ..support import assert_same, image
from . import rig

pytestmark = rig.needs_rig
# torch 2 still compiles these, but no op of its launches them.
NEVER_LAUNCHED = {
    "adaptive_average_gradinput",
    "max_unpooling2d_backward_kernel",
    "max_unpooling3d_backward_kernel",
}


@pytest.fixture(autouse=True)
def without_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.mark.parametrize("most", rig.NARROWED_SIZES)
@pytest.mark.parametrize("name", CALLS)
def test_the_bits_are_the_healthy_run_s(name, most):
    healthy, gradients = both_passes(name)
    before = rig.refused_count()
    with rig.refusing_listed(most), enabled(prefer="gpu"):
        found, found_gradients = both_passes(name)
    if rig.refused_count() == before:
        pytest.skip("its blocks are this small already")
    assert {record.route for record in fallbackguard.report()} == {"relaunch"}
    assert torch.equal(found, healthy)
    assert_same(found_gradients, gradients, 1e-5)  # Atomic sums come in another order.


def test_a_kernel_whose_threads_share_memory_is_not_narrowed():
    x = image("cuda", 2, 8192)
    healthy = x.softmax(1)
    with rig.refusing("SoftMax", over=32), enabled(prefer="gpu"):
        assert_same(x.softmax(1), healthy)
    assert [record.route for record in fallbackguard.report()] == ["cpu"]


@pytest.mark.parametrize("most", rig.NARROWED_SIZES)
def test_the_calls_reach_every_listed_kernel_that_is_installed(most):
    with rig.refusing_listed(most), enabled(prefer="gpu"):
        for name in CALLS:
            both_passes(name)
    narrowed = {record.kernel for record in fallbackguard.report()}
    assert rig.installed_listed_kernels() - narrowed - NEVER_LAUNCHED == set()
