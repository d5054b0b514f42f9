"""Inputs that are made again for a backward op, in place of ones that autograd has freed."""

import pytest
import torch

from fallbackguard._substitutes.same_gradient import remake_for

from ...support import assert_same, needs


@needs("torch_scatter")
@pytest.mark.parametrize("name, worst", [("scatter_max", "-inf"), ("scatter_min", "inf")])
def test_a_remade_input_has_the_same_elements_picked(name, worst):
    import torch_scatter

    x = torch.tensor([3.0, 3, -3, -3, float(worst), float("nan")])
    index, op = torch.tensor([0, 0, 2, 2, 3, 4]), getattr(torch_scatter, name)
    picks = op(x, index, 0)[1]
    remade = remake_for(f"torch_scatter::{name}")([picks], x, index, 0, None, None)
    assert_same(op(remade, index, 0)[1], picks)
