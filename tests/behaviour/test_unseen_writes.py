"""A user's substitute never repeats a write that no version counter has shown."""

import random

import numpy as np
import pytest
import torch

from fallbackguard import FallbackError, guard

from ..support import assert_same, refused_kernel

either_substitute = pytest.mark.parametrize("option", ["cpu", "gpu"])


def adds_unseen(state):
    state.data.add_(1)
    refused_kernel()


@either_substitute
@pytest.mark.parametrize("add", [lambda state: state.add_(1), lambda state: state.data.add_(1)])
def test_a_substitute_that_adds_in_place_is_an_error_that_force_cures(device, option, add):
    state = torch.zeros(2).to(device)
    with pytest.raises(FallbackError, match="force=True"):
        guard(adds_unseen, **{option: add})(state)
    assert state.tolist() == [1, 1]  # As the first try has left it.
    guard(adds_unseen, force=True, **{option: add})(state)
    assert state.tolist() == [2, 2]


@either_substitute
def test_a_substitute_that_only_fills_an_output_serves_and_has_its_gradient(device, option):
    def half_done(x, out):
        out.data[0] = 7
        refused_kernel()

    x, out = torch.ones(2).to(device).requires_grad_(), torch.zeros(2).to(device)
    found = guard(half_done, **{option: lambda x, out: out.copy_(x * 3)})(x, out)
    assert found is out and out.tolist() == [3, 3]
    assert_same(torch.autograd.grad(out.sum(), x), [torch.full((2,), 3.0).to(device)])


def test_a_gpu_substitute_that_writes_nothing_is_called_once(device):
    calls = []
    fn = guard(lambda x: refused_kernel(), gpu=lambda x: calls.append(x) or x * 2)
    assert fn(torch.ones(1).to(device)).item() == 2 and len(calls) == 1


@pytest.mark.parametrize("make", [torch.Generator, random.Random, np.random.RandomState])
def test_a_random_generator_in_an_argument_counts_as_changed(device, make):
    with pytest.raises(FallbackError, match="force=True"):
        guard(lambda x, settings: refused_kernel())(torch.ones(1).to(device), {"rng": make()})


@either_substitute
def test_a_substitute_may_size_an_empty_output_and_fill_it(device, option):
    x, out = torch.ones(3).to(device), torch.zeros(0).to(device)
    substitute = {option: lambda x, out: out.resize_(3).copy_(x * 2)}
    assert guard(lambda x, out: refused_kernel(), **substitute)(x, out).tolist() == [2, 2, 2]
