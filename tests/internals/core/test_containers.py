"""Finding the tensors in nested arguments."""

import pytest

from fallbackguard import FallbackError, guard
from fallbackguard._core.containers import MAX_DEPTH, entries

from ...behaviour.test_cpu import on_cpu
from ...support import image


def test_nesting_past_the_limit_is_refused_but_only_in_a_rescue(device):
    deep = image(device)
    for _ in range(5000):
        deep = [deep]
    assert guard(len)(deep) == 1 and entries(deep)
    with pytest.raises(FallbackError, match=f"nested more than {MAX_DEPTH} deep"):
        on_cpu(len)(deep)
