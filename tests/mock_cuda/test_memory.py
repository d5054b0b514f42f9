"""Healthy training needs little more GPU memory in a scope."""

import mock_cuda  # noqa: F401
import pytest

from benchmarks import memory


@pytest.mark.parametrize("case", [memory.residual_blocks, memory.upsampling_decoder])
def test_the_peak_is_within_a_tenth_of_the_unguarded(case):
    plain, guarded = memory.peaks(case())
    assert plain > 2**24 and guarded <= 1.1 * plain
