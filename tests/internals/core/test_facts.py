"""The table of facts, against what torch 2 says of its own ops."""

import pytest
import torch

from fallbackguard._compat import dispatch
from fallbackguard._core import facts

pytestmark = pytest.mark.skipif(not hasattr(torch, "compile"), reason="needs torch 2's tags")


@pytest.fixture(scope="module")
def overloads():
    found = []
    for name in sorted(dispatch.all_overloads()):
        if name.startswith("aten::") and hasattr(torch.ops.aten, name[6:].partition(".")[0]):
            found.append((name[6:].partition(".")[0], dispatch.overload(name)))
    assert len(found) > 2000
    return found


def test_every_op_that_torch_calls_seeded_is_random(overloads):
    seeded = {name for name, op in overloads if torch.Tag.nondeterministic_seeded in op.tags}
    # A backward op repeats the forward op's random numbers, from a seed that it is given.
    missed = {n for n in seeded if not facts.facts_of(n).is_random and "backward" not in n}
    # These two carry the tag, but only choose a kernel or compute a softmax.
    assert len(seeded) > 30 and missed <= {"_fused_sdp_choice", "_nested_tensor_softmax_with_shape"}


def test_every_argument_that_a_schema_marks_may_be_written(overloads):
    for name, op in overloads:
        for argument in op._schema.arguments:
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and "Tensor" in str(argument.type):
                given = {argument.name: torch.ones(1)} if argument.kwarg_only else {}
                assert facts.may_write(f"aten::{name}", name, given), op


def test_an_op_that_is_called_in_place_writes_its_first_argument(overloads):
    in_place = [op for name, op in overloads if facts.facts_of(name).is_in_place]
    unmarked = [op for op in in_place if not op._schema.is_mutable]
    assert len(in_place) > 300 and not [op for op in unmarked if "Tensor" in str(op._schema)]


@pytest.mark.parametrize("name", ["add", "conv2d", "cumsum", "relu"])
def test_an_ordinary_op_writes_only_to_its_out(name):
    assert not facts.may_write(f"aten::{name}", name, {})
    assert not facts.may_write(f"aten::{name}", name, {"out": None})
    assert facts.may_write(f"aten::{name}", name, {"out": torch.ones(1)})
