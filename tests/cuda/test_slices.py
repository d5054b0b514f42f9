"""Thin slices of large tensors travel alone."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard._cuda import slices

from ..support import assert_same, needs_torch

spans = st.builds(slice, st.integers(0, 2), st.integers(3, 6), st.integers(1, 3))
cuts = st.tuples(*[spans | st.integers(0, 5) | st.just(slice(None))] * 2, spans)


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(slices, "SLACK", 0)
    monkeypatch.setattr(slices, "CHUNK", 50)


def program(x, y):
    """It reads, writes, and returns views and what tells a view from a copy."""
    x.add_(y.sum())
    return x * 2, x[..., 1:], x.reshape(-1), x.contiguous(), x.transpose(0, -1)[::2], y


@given(cuts, cuts, st.booleans(), st.booleans())
def test_a_rerun_on_slices_is_the_plain_call(device, first, second, is_turned, has_kernel):
    def run(fn):
        big = torch.arange(6.0 * 6 * 20).view(6, 6, 20).to(device)
        x, y = big[first], big[second]
        results = fn(x.transpose(0, -1) if is_turned else x, y)
        big.neg_()  # What is a view changes with it.
        return [big, *results]

    healthy, plain_copy = run(program), torch.Tensor.copy_

    def copy_(target, source, *rest):
        if has_kernel or all(each.is_contiguous() for each in (target, source)):
            return plain_copy(target, source, *rest)
        if device.type != "cpu" and device in (target.device, source.device):
            raise RuntimeError("too many resources requested for launch")
        return plain_copy(target, source, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", copy_, raising=False)
        assert_same(run(guard(program, cpu=program, force=True)), healthy, 0)


def test_little_is_moved_forward_backward_or_for_overlapping_slices(device):
    big = torch.rand(100, 1000).to(device).requires_grad_()

    def run():
        out = torch.mul(big[1:, :2], big[:-1, :2]) * big[1:, 7:8].expand(-1, 2)
        return [out, *torch.autograd.grad(out.sum(), big)]

    healthy = run()
    with enabled(force=["mul"]):
        found = run()
    assert_same(found, healthy)
    assert 0 < sum(record.bytes_moved for record in fallbackguard.report()) < 20_000


def test_reshaping_a_slice_in_place_is_refused_and_harms_nothing(device):
    big = torch.ones(9, 99).to(device)
    with pytest.raises(FallbackError, match="thin slice"):
        guard(lambda x: x.unsqueeze_(0), force=True)(big[:, 0])
    assert big.sum() == 9 * 99


@needs_torch(torch, "view_as_complex")
def test_pairs_can_still_be_viewed_as_complex(device):
    big = torch.rand(9, 100).to(device)
    found = guard(lambda x: torch.view_as_complex(x).abs(), force=True)(big[:, :2])
    assert_same(found, big[:, :2].norm(dim=1))
