"""A seeded slice of tests/conformance, and proof that its judge can fail."""

import json

import pytest

from ..support import ROOT, needs, needs_second_device, output_of

pytestmark = [needs_second_device, needs("expecttest")]

SLICE = """
import json, random
from tests.conformance import cases, run
names = random.Random(0).sample([name for name in cases.ENTRIES if " " not in name], 70)
names += filter(cases.HAS_GPU_SUBSTITUTE.match, cases.ENTRIES)
print(json.dumps([row for name in names for row in run.run_entry(name, 2)]))
"""

SABOTAGE = """
import json, torch
from fallbackguard._substitutes import CPU_SUBSTITUTES
from tests.conformance import run
outcomes = []
for entry, op, fault in [
    ("cumsum", "cumsum", lambda y: y * 1.1),
    ("cumsum", "cumsum", lambda y: y.double()),
    ("cumsum", "cumsum", lambda y: y.transpose(0, -1).contiguous().transpose(0, -1)),
    ("argsort", "argsort", lambda y: y.flip(-1)),
    ("randn_like", "randn_like", lambda y: y * 3 + 1),
    ("linalg.eigh", "linalg_eigh", lambda y: type(y)((y[0], y[1].flip(-1)))),
]:
    real = getattr(torch, op, torch.linalg.eigh)
    CPU_SUBSTITUTES["aten::" + op] = lambda device, *args, **kw: fault(real(*args, **kw))
    rows = run.run_entry(entry, 6)
    del CPU_SUBSTITUTES["aten::" + op]
    outcomes.append([row[3] for row in rows if row[1:3] == ("float32", "function")])
print(json.dumps(outcomes))
"""


def rows_of(source):
    """In a process of its own: importing torch's database changes global settings."""
    return json.loads(output_of("-c", source, cwd=ROOT).splitlines()[-1])


@pytest.mark.slow
def test_a_slice_of_the_operator_database():
    rows = rows_of(SLICE)
    assert [row for row in rows if row[3] == "wrong"] == []
    assert len({row[0] for row in rows}) > 60
    assert sum(row[3] in ("equal", "valid") for row in rows) >= 0.98 * len(rows)


@pytest.mark.slow
def test_the_judge_notices_each_kind_of_fault():
    for outcomes in rows_of(SABOTAGE):
        assert "wrong" in outcomes
