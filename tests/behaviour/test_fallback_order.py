"""Which way each kind of op is rescued, under each option and with a guard round it."""

import collections
import contextlib
import functools
import types

import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from .. import toy
from ..support import (
    REFUSED,
    RESIZE,
    assert_same,
    image,
    in_a_rerun,
    new_op,
    refused_kernel,
    resize,
)

pytestmark = [toy.needs_compiler, pytest.mark.usefixtures("toy_driver")]

# `call(x, **options)` fails inside `with failing():`. `healthy(x)` is what it should give.
Case = collections.namedtuple("Case", "name call healthy failing")


def in_a_scope(fn):
    return lambda x, **options: enabled(**options)(fn)(x)


def guarded(fn, **substitutes):
    return lambda x, **options: guard(fn, name="mine", **substitutes, **options)(x)


@contextlib.contextmanager
def refusing_the_toy():
    toy.refuse()
    yield


def times_four(x):
    return x * 4


def gradient_of(fn):
    def gradient(x):
        leaf = x.detach().requires_grad_()
        out = fn(leaf)
        return torch.autograd.grad(out, leaf, out.detach())[0]

    return gradient


def kernel_of(toys):
    """Multiply by four: with the toy's kernels, or in a rerun with a CPU branch."""
    return lambda x: x * (4 if in_a_rerun() else toy.value_after(toys.plain("prints")))


def builtin(toys):
    return Case(RESIZE, in_a_scope(resize), resize, functools.partial(refuse, RESIZE))


_OPS = {}


def extension(toys):
    if not hasattr(getattr(torch, "library", None), "custom_op"):
        pytest.skip("this torch cannot define an op in Python")
    if not _OPS:
        _OPS["launch"] = new_op("order", "launch(Tensor x) -> Tensor", kernel_of(toys))
    return Case("launch", in_a_scope(_OPS["launch"]), times_four, refusing_the_toy)


def pybind11(toys):
    toys.points()
    index = torch.tensor([[4, 0]] * 2, dtype=torch.int32).to(toys.device)

    def gather(x):
        found = toys.points().gather_points(x[:, :, 0].contiguous(), index)
        return healthy(x) if found is None else found  # The toy's kernel computes nothing.

    def healthy(x):
        return x[:, :, 0, [4, 0]]

    return Case("gather_points", in_a_scope(gather), healthy, refusing_the_toy)


def function(toys):
    return Case("mine", guarded(kernel_of(toys)), times_four, refusing_the_toy)


def function_with_cpu(toys):
    return Case("mine", guarded(kernel_of(toys), cpu=times_four), times_four, refusing_the_toy)


def function_with_gpu(toys):
    return Case("mine", guarded(kernel_of(toys), gpu=times_four), times_four, refusing_the_toy)


def grow(x: torch.Tensor) -> torch.Tensor:
    return F.interpolate(x, size=[7, 9], mode="bilinear", align_corners=False)


def script(toys):
    return Case(RESIZE, in_a_scope(torch.jit.script(grow)), resize, lambda: refuse(RESIZE))


def custom_backward(toys):
    kernel = kernel_of(toys)

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 4)
        backward = staticmethod(lambda ctx, gradient: kernel(gradient))

    def call(x, **options):
        return gradient_of(guard(Scale.apply, **options))(x)

    return Case("Scale_backward", call, gradient_of(times_four), refusing_the_toy)


SETTINGS = ("default", "gpu", "no PTX", "no PTX, gpu", "forced", "forced, gpu")
ROUTES = {
    builtin: "cpu gpu cpu gpu cpu gpu",
    extension: "cpu relaunch cpu cpu cpu cpu",
    pybind11: "relaunch relaunch cpu gpu cpu gpu",
    function: "relaunch relaunch cpu cpu cpu cpu",
    function_with_cpu: "cpu cpu cpu cpu cpu cpu",
    function_with_gpu: "gpu gpu gpu gpu gpu gpu",
    script: "cpu gpu cpu gpu cpu gpu",
    custom_backward: "relaunch relaunch cpu cpu cpu cpu",
}


@pytest.fixture(params=ROUTES, ids=lambda make: make.__name__)
def make(request):
    return request.param


@pytest.fixture
def case(make, device, plain, points):
    return make(types.SimpleNamespace(device=device, plain=plain, points=points))


@pytest.mark.parametrize("in_a_guard", [False, True])
@pytest.mark.parametrize("setting", SETTINGS)
def test_each_kind_of_op_takes_its_route(make, case, setting, in_a_guard, device, request):
    if "no PTX" in setting:
        request.getfixturevalue("no_relaunch")
    options = {"prefer": "gpu" if "gpu" in setting else None}
    if "forced" in setting:
        options.update(force=[case.name], strict=True)
    call, x = functools.partial(case.call, **options), image(device)
    healthy = case.healthy(x)
    with case.failing():
        assert_same((guard(call) if in_a_guard else call)(x), healthy)
    report = fallbackguard.report()
    assert [record.route for record in report] == [ROUTES[make].split()[SETTINGS.index(setting)]]
    assert not report.failures


def test_strict_stops_each_kind_of_op_and_a_guard_round_it_too(case, device):
    with case.failing(), pytest.raises(FallbackError, match="strict=True"):
        guard(lambda x: case.call(x, strict=True))(image(device))
    report = fallbackguard.report()
    assert not len(report) and [failure.calls for failure in report.failures] == [1]


def test_the_error_gives_each_fallback_s_reason_in_order(device):
    x = image(device, 1, 1, 4, 4)
    with refuse("grid_sampler"), pytest.raises(FallbackError) as caught, enabled(prefer="gpu"):
        torch.grid_sampler(x, x, 0, 0, False)  # Neither fallback takes a grid of this shape.
    lines = str(caught.value).replace(" (simulated)", "").splitlines()
    assert lines[0].startswith("grid_sampler cannot be rescued: its GPU substitute")
    assert lines[1] == f"  CUDA said: CUDA error: {REFUSED}"
    assert lines[2].startswith("  Next, its rerun on the CPU failed too")


def test_an_inner_guard_s_reason_comes_before_the_outer_guard_s(device):
    def no_luck(x):
        raise ValueError("no luck")

    inner = guard(lambda x: refused_kernel(), name="inner", cpu=no_luck)
    with pytest.raises(FallbackError) as caught:
        guard(lambda x: inner(x), name="outer")(image(device))
    lines = str(caught.value).splitlines()
    assert lines[0].startswith("inner cannot be rescued") and "no luck" in lines[0]
    assert lines[-1].startswith("  For outer as a whole")
    assert [(each.op, each.calls) for each in fallbackguard.report().failures] == [("inner", 1)]


def test_an_inner_error_that_the_outer_guard_rescues_is_no_failure(device, log):
    inner, x = guard(lambda x: refused_kernel(), cpu=lambda x: 1 / 0), image(device)
    assert_same(guard(lambda x: inner(x), name="outer", cpu=times_four)(x), x * 4)
    assert [record.op for record in fallbackguard.report()] == ["outer"]
    assert not fallbackguard.report().failures and len(log) == 1
