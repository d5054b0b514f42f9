"""A substitute beside another framework's arrays, whose writes no version counter shows."""

import pytest
import torch

from fallbackguard import FallbackError, guard

from ..support import REFUSED, needs

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    needs("cupy"),
]


def halves_and_fails(rows):
    rows /= 2
    raise RuntimeError(REFUSED)


@pytest.mark.parametrize("option", ["cpu", "gpu"])
def test_a_substitute_that_changes_a_cupy_array_is_an_error(option):
    import cupy

    rows = cupy.full((4, 3), 8, "float32")[:, :2]
    with pytest.raises(FallbackError, match="force=True"):
        guard(halves_and_fails, **{option: lambda rows: rows.__itruediv__(2)})(rows)
    assert rows.tolist() == [[4, 4]] * 4


@pytest.mark.parametrize("option", ["cpu", "gpu"])
def test_a_substitute_that_fills_a_cupy_array_serves(option):
    import cupy

    rows = cupy.full((4, 3), 8, "float32")
    guard(halves_and_fails, **{option: lambda rows: rows[:2].fill(1)})(rows)
    assert rows[:, 0].tolist() == [1, 1, 4, 4]
