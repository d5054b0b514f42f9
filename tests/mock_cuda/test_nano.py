"""Ops and whole models under the Nano's rule, with old torch's real register counts."""

import contextlib
import random

import pytest
import torch

import fallbackguard
from fallbackguard._cli import checkup, probes
from fallbackguard._cli.forecast import table

from .. import nano_models
from . import forecast_table, nano
from .larger_cases import ALL_CASES, ctc_case

TOLERANCES = {torch.float16: 1e-2, torch.float32: 1e-4, torch.float64: 1e-9}


@pytest.mark.parametrize("name", ALL_CASES)
def test_each_refused_op_is_rescued_with_the_cpu_s_values(name):
    for (dtype, direction), both in forecast_table.trials(name).items():
        if not both[0].refusals:
            assert not both[0].routes
            continue
        wide = torch.float32 if dtype is torch.float16 else dtype
        expected = forecast_table.one_pass(name, "cpu", wide, direction, rounding=dtype)
        for trial in both:
            assert trial.routes and not trial.error, (dtype, direction, trial)
            assert [(r.shape, r.dtype) for r in trial.results] == [
                (e.shape, dtype if e.is_floating_point() else e.dtype) for e in expected
            ]
            if set(trial.routes.values()) == {"cpu"}:  # The mock's own kernels compute nothing.
                close = TOLERANCES[dtype]
                for found, right in zip(trial.results, expected):
                    assert torch.allclose(found.double(), right.double(), close, close)
        assert set(both[0].routes.values()) == {"cpu"}


def test_the_shipped_table_is_what_the_rule_gives():
    assert table.read(f"torch{nano.VERSION}") == forecast_table.rows()


def test_the_table_predicts_no_refusal_that_the_rule_does_not_make():
    predicted = {row[:4] for row in table.read(f"torch{nano.VERSION}")}
    wrong = {
        name
        for name in ALL_CASES
        for (_, direction), (trial, _) in forecast_table.trials(name).items()
        for kind in filter(None, trial.kinds.values())
        if (*kind, direction) in predicted and not trial.refusals and not trial.error
    }
    assert wrong <= {"mode 1000"}  # In float64, other sizes of it are refused.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ctc_loss_is_predicted_at_just_the_sizes_that_are_refused(dtype, monkeypatch):
    predicted = {row[:4] for row in table.read(f"torch{nano.VERSION}")}
    draw = random.Random(0).choice
    for _ in range(40):
        sizes = draw([40, 64, 100, 200, 300]), draw([1, 3, 6, 11, 17, 25]), draw([3, 10, 16, 40])
        monkeypatch.setitem(ALL_CASES, "drawn", ctc_case(*sizes))
        for direction in forecast_table.DIRECTIONS:
            trial = forecast_table.trial("drawn", dtype, direction, "gpu")
            is_predicted = (*trial.kinds["ctc_loss"], direction) in predicted
            assert is_predicted == bool(trial.refusals), (sizes, direction, trial.refusals)


@pytest.mark.parametrize("name", nano_models.REFUSED_ON_1_10)
def test_each_model_is_rescued(name):
    made = nano_models.make(name)
    if made is None:
        pytest.skip("this torchvision lacks it")
    model, x = made[0].cuda(), made[1].cuda()
    for prefer, route in (("cpu", "cpu"), ("gpu", "relaunch")):
        fallbackguard.reset()
        nano.refusals()
        model.zero_grad()
        with fallbackguard.enabled(prefer=prefer), nano.rule():
            with torch.no_grad():
                model.eval()(x)
            nano_models.loss(model.train()(x)).backward()
        report = fallbackguard.report()
        assert next(model.parameters()).grad is not None and not report.failures
        assert {record.route for record in report} == ({route} if nano.refusals() else set())
    if nano.VERSION == "1.10":
        assert {record.op for record in report} == nano_models.REFUSED_ON_1_10[name]


def test_the_doctor_finds_each_op_of_the_table_refused():
    """A probe's values mean nothing here, so each pass is run and only its launches are judged."""
    found, rows = set(), table.read(f"torch{nano.VERSION}")
    for probe in probes.PROBES:
        if any(row.op == probe.op for row in rows):
            for dtype in probe.dtypes:
                with nano.rule(), fallbackguard.enabled(prefer="gpu"):
                    with contextlib.suppress(RuntimeError):  # Some have no kernel for half.
                        checkup._run(probe, "cuda", dtype, dtype, bool(probe.backward))
            found.update(record.op for record in fallbackguard.report())
    assert {row.op + "_backward" * (row.direction == "backward") for row in rows} - found == set()
