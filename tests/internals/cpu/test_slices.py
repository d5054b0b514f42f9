"""A thin slice of a large tensor is cloned before it travels, if the op only reads it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fallbackguard
from fallbackguard import enabled, guard
from fallbackguard._cpu import copies

from ...support import REFUSED, assert_same

spans = st.builds(slice, st.integers(0, 2), st.integers(3, 6), st.integers(1, 3))
cuts = st.tuples(*[spans | st.integers(0, 5) | st.just(slice(None))] * 2, spans)


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(copies, "SLACK", 0)


def program(x, y):
    """Read, write, and return views and what tells a view from a copy."""
    x.add_(y.sum())
    return x * 2, x[..., 1:], x.reshape(-1), x.contiguous(), x.float(), x.transpose(0, -1)[::2], y


@given(cuts, cuts, st.booleans(), st.sampled_from(["ops", "function"]))
def test_a_rerun_on_slices_is_the_plain_call(device, first, second, is_turned, forced):
    def run(fn):
        big = torch.arange(6.0 * 6 * 20).view(6, 6, 20).to(device)
        x, y = big[first], big[second]
        results = fn(x.transpose(0, -1) if is_turned else x, y)
        big.neg_()  # What is a view changes with it.
        return [big, *results]

    ops = ["add_", "sum", "mul", "index", "reshape", "contiguous", "float"]
    assert_same(run(guard(program, force=ops if forced == "ops" else True)), run(program), 0)


def test_if_the_clone_is_refused_too_the_whole_stretch_travels(device, monkeypatch):
    def refused(*args):
        raise RuntimeError(REFUSED)

    big = torch.rand(9, 100).to(device)
    healthy = big[:, 0].neg()
    monkeypatch.setattr(torch.Tensor, "clone", refused, raising=False)
    with enabled(force=["neg"]):
        assert_same(big[:, 0].neg(), healthy)
    assert fallbackguard.report()[0].bytes_moved > 800 * 4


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
