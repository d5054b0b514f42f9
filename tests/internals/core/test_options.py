"""Reading options from environment variables."""

import re


def test_a_variable_can_hold_a_pattern(monkeypatch):
    from fallbackguard._core.options import from_environment

    monkeypatch.setenv("FALLBACKGUARD_ALSO", "oom,/CUDNN_{1,2}S/, no_kernel")
    assert from_environment().also == ("oom", re.compile("CUDNN_{1,2}S"), "no_kernel")
