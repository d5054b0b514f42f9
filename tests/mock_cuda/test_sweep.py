"""Old torch's own CUDA code, with each of its kernels refused in turn."""

import pytest

from .cases import CASES, NO_CPU_KERNEL
from .sweep import sweep


@pytest.mark.parametrize("name", CASES)
def test_each_kernel_in_turn(name):
    rows = sweep(name)
    assert rows
    for row in rows:
        if name in NO_CPU_KERNEL:
            assert row.outcome == "error" and "On the CPU" in row.detail, row
        elif row.direction == "forward" or row.threads >= 1024:
            assert row.outcome == "rescued", row
        elif row.outcome != "rescued":
            assert row.outcome == "error" and "at the step of" in row.detail, row
