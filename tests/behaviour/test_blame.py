"""Who gets a turn at a failure, and what the program and the report see of it."""

import threading

import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from ..support import REFUSED, RESIZE, assert_same, fallen, has_modes, image, needs_torch, resize


class Empty(RuntimeError):
    pass


def checking(error):
    def step(x):
        if not len(x):
            raise error("empty frame")
        return x.sin()

    return step


@pytest.mark.parametrize("error", [ValueError, Empty, RuntimeError, StopIteration])
@pytest.mark.parametrize("options", ["", "force", "prefer", "cpu", "gpu"])
def test_a_decided_function_s_own_exception_passes_through(device, error, options):
    step = checking(error)
    given = {"force": True, "prefer": "gpu", "cpu": step, "gpu": step}
    fn = guard(step, **{key: given[key] for key in options.split()})
    with refuse("sin"):
        fn(image(device, 4))
        with pytest.raises(error, match="^empty frame$") as caught:
            fn(image(device, 0))
        fn(image(device, 4))
    assert type(caught.value) is error and not fallbackguard.report().failures


def test_an_exception_that_comes_after_the_refused_op_passes_through(device):
    def step(x):
        raise ValueError(f"it came to {len(x.sin())}")

    with refuse("sin"), pytest.raises(ValueError, match="came to 4"):
        guard(step)(image(device, 4))


@pytest.mark.parametrize("force", [[], ["mm"]], ids=["decided", "forced"])
def test_a_mistake_in_a_decided_op_s_arguments_passes_through(device, force):
    x = image(device, 2, 2)
    with refuse("mm"), enabled(force=force):
        x.mm(x)
    with enabled(force=force), pytest.raises(RuntimeError) as caught:
        x.mm(image(device, 3, 3))
    assert type(caught.value) is RuntimeError and not fallbackguard.report().failures


def test_an_exception_that_says_there_is_no_cpu_path_becomes_a_fallback_error(device):
    def needs_a_gpu(x):
        assert x.is_cuda

    with pytest.raises(FallbackError, match="cpu=substitute"):
        guard(needs_a_gpu, force=True)(image(device))


def test_an_exception_after_a_write_to_a_cpu_copy_becomes_a_fallback_error(device):
    with pytest.raises(FallbackError, match="ZeroDivisionError"):
        guard(lambda x: (x.add_(1), 1 / 0), force=True)(image(device))


def refused(*args):
    raise RuntimeError(REFUSED)


def step_with(backward):
    class Step(torch.autograd.Function):
        pass

    Step.forward, Step.backward = staticmethod(lambda ctx, x: x * 2), staticmethod(backward)
    return Step.apply


@pytest.mark.parametrize("inner", ["guard", "scope", "strict", "outranked"])
def test_an_error_that_a_guarded_function_swallows_is_reported(device, inner):
    fails = {
        "guard": guard(refused),
        "scope": enabled()(refused),
        "strict": enabled(strict=True)(resize),
        "outranked": enabled()(resize),
    }[inner]

    def swallows(x):
        for _ in range(2):
            try:
                fails(x)
            except RuntimeError:
                pass
        return sum(failure.calls for failure in fallbackguard.report().failures)

    with refuse(RESIZE):
        assert guard(swallows, cpu=len if inner == "outranked" else None)(image(device)) == 2
    assert [failure.calls for failure in fallbackguard.report().failures] == [2]


class TestInTheBackwardPass:
    def gradient(self, fn, device):
        x = torch.ones(3).to(device).requires_grad_()
        return torch.autograd.grad(fn(x).sum(), x)[0].tolist()

    @pytest.mark.parametrize("version", ["cpu", "gpu"])
    def test_a_guard_s_options_hold_for_its_substitute(self, device, version):
        def too_large(ctx, gradient):
            raise RuntimeError("CUDA error: invalid configuration argument")

        def guarded(backward, **options):
            return guard(step_with(backward), **{version: lambda x: x * 2}, **options)

        assert self.gradient(guarded(too_large, also=["launch_config"]), device) == [2] * 3
        with pytest.raises(FallbackError, match="strict=True"):
            self.gradient(guarded(refused, strict=True), device)
        with pytest.raises(RuntimeError, match=REFUSED) as caught:
            self.gradient(guarded(refused, exclude=["Step_backward"]), device)
        assert not isinstance(caught.value, FallbackError)

    @pytest.mark.parametrize("inner_substitute", [None, torch.sin])
    def test_an_op_that_a_custom_backward_calls_comes_before_any_cpu_substitute(
        self, device, inner_substitute
    ):
        inner = guard(step_with(lambda ctx, gradient: gradient.cumsum(0)), cpu=inner_substitute)
        with refuse("cumsum"):
            assert self.gradient(guard(lambda x: inner(x), cpu=torch.sin), device) == [1, 2, 3]
        assert fallen() == {"cumsum"}

    @pytest.mark.parametrize("inner_substitute", [None, refused])
    def test_the_outer_guard_gets_its_turn(self, device, inner_substitute):
        inner = guard(step_with(refused), cpu=inner_substitute)
        outer = guard(lambda x: inner(x * 3) + x, name="outer", cpu=lambda x: x * 7)
        assert self.gradient(outer, device) == [7] * 3
        assert fallen() == {"outer_backward"} and not fallbackguard.report().failures

    @needs_torch(torch, "compile")
    def test_an_inner_guard_s_options_hold_in_a_pass_that_an_outer_one_begins(self, device):
        inner = guard(pool, strict=True)
        with refuse("avg_pool2d_backward"), pytest.raises(FallbackError, match="strict=True"):
            guard(lambda x: inner(x).sum().backward())(image(device, grad=True))

    @pytest.mark.parametrize("options", [{"strict": True}, {"exclude": ["Step_backward"]}], ids=str)
    def test_the_outer_guard_gets_no_turn_if_the_inner_one_forbids_a_rescue(self, device, options):
        inner = guard(step_with(refused), **options)
        with pytest.raises(RuntimeError, match=REFUSED):
            self.gradient(guard(lambda x: inner(x), cpu=lambda x: x * 2), device)
        assert not fallen()

    def test_the_inner_guard_s_substitute_comes_before_the_outer_guard_s(self, device):
        inner = guard(step_with(refused), name="inner", cpu=lambda x: x * 2)
        outer = guard(lambda x: inner(x * 3) + x, cpu=lambda x: x * 100)
        assert self.gradient(outer, device) == [7] * 3 and fallen() == {"inner_backward"}


def on_a_new_thread(fn, *args):
    found = []
    worker = threading.Thread(target=lambda: found.append(fn(*args)))
    worker.start()
    worker.join()
    return found[0]


def pool(x):
    return F.avg_pool2d(x, 1)


@needs_torch(torch, "compile")
class TestEachThreadNumbersItsNodesFromZero:
    def test_each_node_is_its_own_guard_s(self, device):
        first, second = guard(pool), guard(pool, force=["pool_backward"])
        out = on_a_new_thread(second, on_a_new_thread(first, image(device, grad=True)))
        unused = on_a_new_thread(guard(pool, strict=True), image(device, grad=True))
        with refuse("avg_pool2d_backward"):
            out.sum().backward()
        assert unused.grad_fn
        assert {r.reason for r in fallbackguard.report()} == {"launch_resources", "forced"}

    @pytest.mark.parametrize("feeds_the_guard", [False, True])
    def test_an_unguarded_node_is_nobody_s(self, device, feeds_the_guard):
        if not has_modes():
            pytest.skip("old torch's path hooks every node while a guard lives")
        out = on_a_new_thread(pool, image(device, grad=True))
        other = on_a_new_thread(guard(torch.sin), out)
        with refuse("avg_pool2d_backward"), pytest.raises(RuntimeError, match=REFUSED):
            (other if feeds_the_guard else out).sum().backward()
        assert not fallen()


@needs_torch(getattr(torch.autograd, "graph", None), "saved_tensors_hooks")
def test_force_outranks_a_decision_under_saved_tensor_hooks(device):
    x = image(device, grad=True)
    healthy = x.tanh()
    with refuse("tanh") as refusals:
        with enabled():
            x.tanh()
        before, hooks = refusals.count, (torch.Tensor.detach, lambda tensor: tensor)
        with enabled(force=["tanh"], strict=True), torch.autograd.graph.saved_tensors_hooks(*hooks):
            assert_same(x.tanh(), healthy)
    assert refusals.count == before
