"""Each kind of op takes the first route that can serve it, in the order that the manual gives."""

import contextlib
import itertools
import os
import types

import pytest

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard._kernels import GPU_SUBSTITUTES
from fallbackguard._kernels.registry import GpuSubstitute
from fallbackguard._model import ops
from fallbackguard._model.errors import Obstacle
from fallbackguard._rescue import ladder
from fallbackguard._routes import second_copy
from fallbackguard.testing import refuse

from ..cuda import toy
from ..support import REFUSED, RESIZE, ROOT, assert_same, image, in_a_rerun, resize
from .kinds import CASES, RELAUNCH

ROUTES = {
    route.title: route
    for each in ladder.LADDERS.values()
    for route in (*each.by_default, *each.preferring_gpu)
}
ERROR, OUTER = "an error", "the outer guard"


def rows_under(heading):
    with open(os.path.join(ROOT, "docs", "how-it-works.md"), encoding="utf-8") as file:
        table = file.read().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def manual():
    """By kind of op, its routes by default and with prefer="gpu"."""
    rows = rows_under("Kind of op")
    return {kind: (default.split(", "), gpu.split(", ")) for kind, default, gpu in rows}


def test_the_manual_s_table_is_the_code_s():
    assert manual() == {
        each.title: ([r.title for r in each.by_default], [r.title for r in each.preferring_gpu])
        for each in ladder.LADDERS.values()
    }


def test_the_manual_describes_every_route():
    described = {title for row in rows_under("Route") for title in row[0].split(", ")}
    assert described == {r.title for each in ladder.LADDERS.values() for r in each.by_default}


def test_every_kind_of_op_has_a_ladder():
    kinds = {kind for kind in vars(ops).values() if isinstance(kind, type)}
    kinds = {kind for kind in kinds if issubclass(kind, ops.Op)} - {ops.Op, ops.PythonOp}
    assert kinds == set(ladder.LADDERS)


def expected(case, blocked, prefer, option, outer):
    is_script = case.kind == "Scripted code"  # The ops inside it fail, and obey the options.
    if outer == "twin" and case.is_part and (option != "force" or is_script):
        return OUTER
    if option == "strict" and not (is_script and blocked):
        return ERROR
    usable = (case.forced_routes if option == "force" else case.routes) - blocked
    for title in manual()[case.kind][prefer == "gpu"]:
        if title in usable:
            return title
    return ERROR if outer is None else OUTER


@contextlib.contextmanager
def observed(monkeypatch, name, blocked):
    """Make these routes decline the op of this name, and list the routes that serve it."""
    served = []

    def spy_on(route, serve):
        def spy(rescue):
            if rescue.call.op.name != name:
                return serve(rescue)
            if route.title in blocked:
                raise Obstacle(f"{route.title} is blocked")
            outcome = serve(rescue)
            served.append(route.title)
            return outcome

        return spy

    with monkeypatch.context() as patch:
        for route in ROUTES.values():
            patch.setattr(route, "serve", spy_on(route, route.serve))
        if RELAUNCH in blocked:
            patch.setattr(second_copy, "_source", lambda *_: "the library has no PTX for this GPU")
        yield served


def outcome(case, x, served, options, outer):
    """What served the call."""

    def inner(x):
        return case.healthy(x) if in_a_rerun() else case.call(x, **options)

    versions = {"cpu": case.healthy} if outer == "twin" else {}
    fn = inner if outer is None else guard(inner, name="outer", **versions)
    healthy = case.healthy(x)
    try:
        with case.failing():
            found = fn(x)
    except FallbackError:
        assert [failure.calls for failure in fallbackguard.report().failures] == [1]
        return ERROR
    assert_same(found, healthy)
    report = fallbackguard.report()
    assert len(report) and not report.failures
    if any(record.op == "outer" and record.route == "cpu" for record in report):
        return OUTER
    return served[0] if served else report[0].route  # A relaunch on the spot needs no route's help.


@toy.needs_compiler
@pytest.mark.parametrize("outer", [None, "plain", "twin"], ids="outer guard: {}".format)
@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_the_first_available_route_serves(
    make, outer, device, plain, points, toy_driver, monkeypatch
):
    case = make(types.SimpleNamespace(device=device, plain=plain, points=points))
    x, wrong = image(device), []
    blocks = [set(), *[{title} for title in sorted(case.routes)], case.routes]
    for blocked, prefer, option in itertools.product(
        blocks, [None, "gpu"], [None, "strict", "force"]
    ):
        fallbackguard.reset()
        options = {"prefer": prefer, "strict": option == "strict"}
        if option == "force":
            options["force"] = [case.name]
        with observed(monkeypatch, case.name, blocked) as served:
            found = outcome(case, x, served, options, outer)
        if found != expected(case, blocked, prefer, option, outer):
            wrong.append((blocked, prefer, option, found))
    assert not wrong


def test_the_error_gives_each_route_s_obstacle_in_order(device, monkeypatch):
    with observed(monkeypatch, RESIZE, set(ROUTES)), refuse(RESIZE):
        with pytest.raises(FallbackError) as caught, enabled(prefer="gpu"):
            resize(image(device))
    assert str(caught.value).replace(" (simulated)", "").splitlines() == [
        f"{RESIZE} cannot be rescued: stand-in is blocked.",
        f"  CUDA said: CUDA error: {REFUSED}",
        "  Next, CPU is blocked.",
    ]


def test_an_inner_op_s_reason_comes_before_the_outer_guard_s(device):
    def no_luck(x):
        raise ValueError("no luck")

    inner = guard(resize, name="inner", cpu=no_luck)
    with refuse(RESIZE), pytest.raises(FallbackError) as caught:
        guard(lambda x: inner(x), name="outer")(image(device))
    lines = str(caught.value).splitlines()
    assert lines[0].startswith("inner cannot be rescued") and "no luck" in lines[0]
    assert lines[-1].startswith("  For outer as a whole")
    assert [(each.op, each.calls) for each in fallbackguard.report().failures] == [("inner", 1)]


@pytest.mark.parametrize("part", ["accepts", "compute"])
def test_a_gpu_substitute_that_raises_is_logged_once(device, monkeypatch, log, part):
    def broken(x):
        raise TypeError("a bug")

    substitute = GpuSubstitute(accepts=lambda x: True, compute=lambda x: x * -1)
    monkeypatch.setitem(GPU_SUBSTITUTES, "aten::neg", substitute._replace(**{part: broken}))
    x = image(device)
    with enabled(force=["neg"], prefer="gpu"):
        assert_same([x.neg(), x.neg()], [x * -1] * 2)
    (event,) = [e for e in log if e["extra"]["fallbackguard"]["event"] == "route_failed"]
    assert "neg" in event["message"] and "Error: " in event["message"]
    assert fallbackguard.report()[0].route == "cpu"


def test_a_mistake_in_the_arguments_is_not_blamed_on_the_gpu_substitute(device, monkeypatch, log):
    substitute = GpuSubstitute(accepts=lambda x, dim: True, compute=lambda x, dim: x.size(dim))
    monkeypatch.setitem(GPU_SUBSTITUTES, "aten::flip", substitute)
    with enabled(force=["flip"], prefer="gpu"), pytest.raises(IndexError):
        image(device).flip(9)
    assert not log
