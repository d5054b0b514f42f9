"""How a decision names a call's arguments."""

import pytest
import torch

from fallbackguard._core.calls import describe
from fallbackguard._core.decisions import wording_of
from fallbackguard._core.ops import op_for


@pytest.mark.parametrize(
    "name, arguments, expected",
    [
        ("topk", (1, 0, True, False), {"largest=True", "sorted=False"}),
        ("var", (False,), {"unbiased=False"}),
        ("var", (0, False, True), {"unbiased=False", "keepdim=True"}),
        ("softmax", (0, torch.float64), {"dtype=torch.float64"}),
        ("eq", (True,), {"args[1]=True"}),
    ],
)
def test_an_argument_is_named_by_the_overloads_that_could_take_it(name, arguments, expected):
    op = op_for(f"aten::{name}", getattr(torch, name))
    call = describe(op, (torch.ones(2), *arguments), {})
    assert wording_of(call.key, op).options == expected
