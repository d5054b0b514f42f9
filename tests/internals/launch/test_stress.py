"""Scopes, threads, library loads and refused launches, all at once."""

import json

import pytest

from ... import toy
from ...support import ROOT, output_of
from ...toy import stress

pytestmark = toy.needs_compiler


@pytest.mark.parametrize("seed", [0, 1])
def test_nothing_hangs_or_aborts_and_every_answer_is_right(seed, tmp_path):
    printed = output_of("-m", "tests.toy.stress", seed, 300, tmp_path, cwd=ROOT)
    outcomes = json.loads(printed.splitlines()[-1])
    assert set(outcomes) == set(stress.ACTIONS), outcomes
