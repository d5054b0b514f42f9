"""Reruns beside an extension: no kernel gets host pointers, and no refusal is left behind."""

import ctypes
import threading

import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse as refuse_op

from ... import toy
from ...support import RESIZE, assert_same, image, in_a_rerun, needs_torch, new_op, resize
from ...toy import refuse, value_after

pytestmark = [toy.needs_compiler, pytest.mark.usefixtures("toy_driver")]
needs_custom_op = needs_torch(getattr(torch, "library", None), "custom_op")


@pytest.fixture(params=["pybind11", "ctypes"])
def launch(request, ext, plain):
    """It launches `add_kernel` and then `double_kernel`, and fails the test if a rerun's ran."""
    function, in_reruns = ext.exits if request.param == "pybind11" else plain("exits"), []

    def call():
        ran = toy.variable("ran").value
        try:
            return value_after(function)
        finally:
            in_reruns.append(in_a_rerun() and toy.variable("ran").value != ran)

    yield call
    assert not any(in_reruns)


def function_with(forward, backward):
    class Name(torch.autograd.Function):
        pass

    Name.forward = staticmethod(lambda ctx, x: x * forward())
    Name.backward = staticmethod(lambda ctx, gradient: gradient * backward())
    return Name


@pytest.mark.parametrize("force", [None, True])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_with_no_ptx_and_no_cpu_path_there_is_a_clear_error(
    device, launch, no_relaunch, where, force
):
    steps = (launch, lambda: 4) if where == "forward" else (lambda: 4, launch)
    fn, x = guard(function_with(*steps).apply, force=force), image(device, grad=True)
    refuse("double_kernel")  # The first kernel is healthy, and would take host pointers.
    with pytest.raises(FallbackError, match="no CPU path.*add_kernel") as caught:
        fn(x).sum().backward()
    assert force or "no PTX" in str(caught.value).splitlines()[0]
    assert len(fallbackguard.report().failures) == 1
    toy.runtime().toy_needs(b"", 16)
    with enabled():
        assert launch() == 4 and x.sum().item() > 0


def test_code_that_hides_its_blocked_launch_is_no_cpu_path(device, launch):
    def careless(x):
        try:
            launch()
        except RuntimeError:
            pass
        return x

    with pytest.raises(FallbackError, match="no CPU path"):
        guard(careless, force=True)(image(device))


def test_a_loop_that_waits_for_a_blocked_launch_finds_an_error(device, plain):
    x = image(device)
    healthy = resize(x) * 4
    with refuse_op(RESIZE):
        assert_same(guard(lambda x: value_after(plain("waits_and_checks")) * resize(x))(x), healthy)
    assert not toy.runtime().cudaGetLastError()


def test_a_cpu_substitute_that_launches_a_kernel_is_no_cpu_path(device, launch):
    with pytest.raises(FallbackError, match="no CPU path"):
        guard(abs, cpu=lambda x: x * launch(), force=True)(image(device))


def test_a_healthy_extension_beside_a_refused_op_keeps_the_call_on_the_gpu(device, launch):
    x = image(device)
    healthy = resize(x) * 4
    with refuse_op(RESIZE):
        assert_same(guard(lambda x: launch() * resize(x))(x), healthy)


def test_other_threads_launch_during_a_rerun(device, ext):
    found = []

    def fn(x):
        other = threading.Thread(target=lambda: found.append(value_after(ext.exits)))
        other.start()
        other.join()
        return x

    guard(fn, force=True)(image(device))
    assert found == [4]


def test_code_that_launches_from_its_own_thread_is_not_rerun(device, ext):
    def fn(x):
        assert not in_a_rerun()
        return x * value_after(ext.in_a_thread)

    refuse()
    with pytest.raises(FallbackError, match="thread of its own"):
        guard(fn)(image(device))


def test_a_shipped_cpu_substitute_is_used_inside_a_rerun(device, points):
    x, index = image(device, 1, 2, 5), torch.tensor([[4, 0]], dtype=torch.int32).to(device)
    gather = guard(lambda x, index: points().gather_points(x, index), force=True)
    points()
    refuse()
    assert_same(gather(x, index), x[:, :, [4, 0]])


@needs_custom_op
@pytest.mark.parametrize("checks", [False, True])
def test_a_python_op_with_no_cpu_path_is_relaunched(device, plain, checks):
    ran = []

    @torch.library.custom_op(f"reruns::op_{checks}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        if checks and in_a_rerun():
            raise NotImplementedError("there is no CPU kernel")
        found = value_after(plain("prints"))
        ran.append(in_a_rerun())
        return x * found

    x = image(device)
    refuse("double_kernel")
    with enabled():
        assert_same([op(x), op(x)], [x * 4] * 2)
    report = fallbackguard.report()
    assert [(r.route, r.calls) for r in report] == [("relaunch", 2)] and not report.failures
    assert ran == [False, False]


@needs_custom_op
@pytest.mark.parametrize("kernel, route", [("add_kernel", "cpu"), ("double_kernel", "relaunch")])
def test_an_op_with_an_output_argument_is_relaunched_or_if_unwritten_takes_the_cpu(
    device, plain, kernel, route, request
):
    if device.type != "lazy":
        pytest.skip("the toy's kernels need host memory")

    if route == "cpu":
        request.getfixturevalue("no_relaunch")

    def run(out):
        if in_a_rerun():
            out.add_(1).mul_(2)
        else:
            plain("prints")(out.host.data_ptr())

    op = new_op("reruns", f"{kernel}(Tensor(a!) out) -> ()", run)
    out = torch.ones(1).to(device)
    refuse(kernel)
    with enabled():
        op(out)
    assert out.item() == 4 and [record.route for record in fallbackguard.report()] == [route]


@pytest.mark.parametrize("hides", [False, True])
def test_after_an_error_from_a_backward_pass_the_next_call_is_not_blamed(
    device, plain, no_relaunch, monkeypatch, hides
):
    def backward():
        value_after(plain("returns"))
        raise RuntimeError("CUDA error: too many resources requested for launch")

    if hides:  # As C++ with no Python above it does, it gives us no frame to raise in.
        monkeypatch.setattr("sys.gettrace", lambda: print)
    x = image(device, grad=True)
    out = function_with(lambda: 4, backward).apply(x)
    refuse()
    with enabled():
        with pytest.raises(FallbackError, match="add_kernel"):
            out.backward(x.detach())
        assert x.sum().item() > 0
    assert [failure.calls for failure in fallbackguard.report().failures] == [1]


class TestACpuSubstituteThatFillsItsArgument:
    @staticmethod
    def guarded(ext, count=3, adds=False):
        def on_gpu(x, out):
            ext.exits(ctypes.addressof(ctypes.c_float()))

        def on_cpu(x, out):
            ext.fill(x.data_ptr(), out.data_ptr(), count, adds)
            return count

        refuse()
        return guard(on_gpu, cpu=on_cpu)

    @pytest.mark.parametrize("count", [3, 2], ids=["wholly", "in part"])
    @pytest.mark.parametrize("before", [0.0, 7.0, float("nan")])
    @pytest.mark.parametrize("on_host", [False, True])
    def test_it_handles_the_first_failure_and_later_calls(
        self, device, ext, count, before, on_host
    ):
        fn, x = self.guarded(ext, count), torch.tensor([0.0, 0.25, 2.0]).to(device)
        for _ in ("first failure", "decided"):
            out = torch.full((3,), before).to("cpu" if on_host else device)
            assert fn(x, out) == count
            assert repr(out.tolist()) == repr([0.0, 1.0, 8.0 if count == 3 else before])

    def test_it_needs_force_if_it_adds_to_the_argument(self, device, ext):
        x, out = torch.ones(3).to(device), torch.ones(3).to(device)
        with pytest.raises(FallbackError, match="changes its input.*force=True"):
            self.guarded(ext, adds=True)(x, out)
