"""What release 0.1.0 stored. tests/data/0.1.0/make.py wrote these files with it."""

import json
import os
import pickle

import pytest
import torch

import fallbackguard
from fallbackguard import enabled, guard
from fallbackguard._state.environment import environment
from fallbackguard.testing import refuse

from ..support import RESIZE, ROOT, assert_same, image, resize

DATA = os.path.join(ROOT, "tests", "data", "0.1.0")


@pytest.mark.parametrize(
    "name, op, route, reason",
    [
        ("function", "resize", "cpu", "launch_resources"),
        ("partial", "mine", "cpu", "forced"),
        ("twin", "resize", "cpu", "launch_resources"),
        ("module", RESIZE, "gpu", "launch_resources"),
    ],
)
def test_a_pickled_guard_keeps_its_options(device, name, op, route, reason):
    with open(os.path.join(DATA, "guards.pickle"), "rb") as file:
        fn = pickle.load(file)[name]
    if name == "module":  # torch 1.11 needs this field, and does not give it to older pickles.
        vars(fn.__wrapped__).setdefault("recompute_scale_factor", None)
    x = image(device)
    expected = x if name == "twin" else fn.__wrapped__(x)
    with refuse(RESIZE):
        assert_same(fn(x), expected)
    assert [(r.op, r.route, r.reason) for r in fallbackguard.report()] == [(op, route, reason)]


def test_every_decision_applies_and_is_kept(device, tmp_path):
    with open(os.path.join(DATA, "decisions.json")) as file:
        document = json.load(file)
    x, path = image(device, grad=True), tmp_path / "decisions.json"
    for entry in document["decisions"]:  # An entry holds only for its own GPU and torch.
        entry["environment"].update(environment(entry["op"], x.device))
    path.write_text(json.dumps(document))
    options = {"decisions": path, "strict": True}

    with refuse("cumsum", "conv2d[dilated]", RESIZE) as refused:
        with enabled(**options):
            x.cumsum(1)
            torch.conv2d(x, x[:, :, :2, :2].contiguous(), dilation=2)
        guard(resize, **options)(x.detach(), "bilinear")
    assert refused.count == 0
    with refuse(RESIZE + "_backward"):
        guard(resize, **options)(x).sum().backward()
    assert len(fallbackguard.report()) == len(document["decisions"]) == 4
    assert json.loads(path.read_text())["decisions"][:4] == document["decisions"]


def test_a_report_that_0_1_0_pickled():
    with open(os.path.join(ROOT, "tests", "data", "0.1.0", "report.pickle"), "rb") as file:
        report = pickle.load(file)
    assert [(r.op, r.calls) for r in report] == [("neg", 1)] and "neg" in str(report)
    assert report.to_dict()["failures"] == []
