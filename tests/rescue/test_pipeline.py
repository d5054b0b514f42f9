"""Each turn that the pipeline can take, through the fast path and through the whole of `run`."""

import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard._cuda import generators
from fallbackguard._intercept.table import table
from fallbackguard._model.ops import TorchOp
from fallbackguard.testing import _launches, refuse

from ..support import REFUSED, RESIZE, assert_same, fallen, image, resize

# Naming an op in any option sends it the long way.
each_path = pytest.mark.parametrize("long_way", [False, True], ids=["fast path", "run"])


@pytest.fixture
def kernel(long_way):
    """Puts a function underneath one op, as its kernel."""

    def put(name, behave):
        def change(op):
            def fn(*args, **kwargs):
                return behave(lambda: op.fn(*args, **kwargs), *args)

            return op.but(fn=fn) if op.name == name else op

        if long_way:
            with enabled(exclude=[name]):
                pass
        table.put_underneath(change)

    with refuse("nothing"):
        yield put


def raising(run, *args):
    raise RuntimeError(REFUSED)


def unchecked(run, *args):
    return _launches.spoil(run())


@each_path
@pytest.mark.parametrize("behave", [raising, unchecked])
def test_a_first_failure_is_rescued(device, kernel, behave):
    x = image(device)
    healthy = x.flip(1)
    kernel("flip", behave)
    with enabled():
        assert_same(x.flip(1), healthy)
    assert fallen() == {"flip"}


@each_path
def test_an_unchecked_failure_outside_any_scope_is_left_as_it_is(device, kernel):
    kernel("flip", unchecked)
    image(device).flip(1)
    assert _launches.runtime.pending and not fallen()


@each_path
@pytest.mark.parametrize("behave", [raising, unchecked])
def test_an_op_that_works_when_tried_again_was_innocent(device, kernel, behave):
    turns = [lambda run: run(), behave]
    kernel("flip", lambda run, *args: turns.pop()(run))
    with pytest.raises(FallbackError, match="works when tried again"), enabled():
        image(device).flip(1)
    assert not fallen()


@each_path
def test_an_earlier_launch_s_failure_stops_the_op_before_it_runs(device, kernel):
    x, ran = image(device), []
    kernel("flip", lambda run, *args: ran.append(1))
    with pytest.raises(FallbackError, match="before flip"), enabled():
        _launches.runtime.pending = True
        x.flip(1)
    assert not ran


@each_path
def test_an_error_that_garbage_caused_is_a_refusal_too(device, kernel):
    def confused(run, *args):
        unchecked(run)
        raise IndexError("garbage")

    x = image(device)
    healthy = x.flip(1)
    kernel("flip", confused)
    with enabled():
        assert_same(x.flip(1), healthy)


@each_path
def test_another_error_passes_through(device, kernel):
    kernel("flip", lambda run, *args: run())
    with pytest.raises(IndexError), enabled():
        image(device).flip(9)


@each_path
def test_an_op_that_had_written_is_not_rerun(device, kernel):
    kernel("add_", lambda run, *args: raising(run()))
    with pytest.raises(FallbackError, match=r"changes its input.*force=\['add_'\]"), enabled():
        image(device).add_(1)


@each_path
def test_statistics_that_the_attempt_had_updated_are_left_alone(device, kernel):
    x, norms = image(device), [torch.nn.BatchNorm2d(3).to(device) for _ in range(2)]
    norms[0](x)
    kernel("batch_norm", lambda run, *args: raising(run()))
    with enabled():
        norms[1](x)
    assert_same(norms[1].running_mean, norms[0].running_mean)


@each_path
def test_the_attempt_s_draws_are_undone(device, kernel):
    x = image(device)
    kernel("rand_like", lambda run, *args: raising(run()))
    with enabled():
        first, again = [(torch.manual_seed(1), torch.rand_like(x))[1] for _ in range(2)]
    assert_same(first, again, 0)


def test_the_generator_is_that_of_the_call_s_own_gpu(monkeypatch):
    every = [torch.Generator(), torch.Generator()]
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    monkeypatch.setattr(torch.cuda, "default_generators", every, raising=False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(generators, "_HAS_OFFSET", False)
    for device, generator in (("cuda:1", every[1]), ("cuda", every[0])):
        setter, _ = generators.save(TorchOp("aten::rand", torch.rand), (3,), {"device": device})
        assert setter.__self__ is generator


def test_a_callable_with_nothing_on_the_gpu_needs_a_twin():
    with pytest.raises(FallbackError, match="none of its arguments"):
        guard(raising)(None)


def test_a_stand_in_that_is_refused_too_is_tried_once(device):
    x = image(device)
    healthy = resize(x)
    with refuse(RESIZE), refuse("addcmul") as second, enabled(prefer="gpu"):
        assert_same([resize(x), resize(x)], [healthy] * 2)
    assert second.count == 1 and [record.route for record in fallbackguard.report()] == ["cpu"]


def backward_of(fn, device):
    fn(image(device, grad=True)).sum().backward()


def test_a_guard_s_options_hold_in_its_backward_pass(device):
    with refuse(RESIZE + "_backward") as refused:
        backward_of(guard(resize, force=["resize_backward"]), device)
        assert refused.count == 0 and fallen() == {"resize_backward"}
        with pytest.raises(FallbackError, match=r"strict=True.*force=\['resize_backward'\]"):
            backward_of(guard(resize, strict=True), device)
        with pytest.raises(RuntimeError, match=REFUSED) as caught:
            backward_of(guard(resize, exclude=["resize_backward"]), device)
        assert not isinstance(caught.value, FallbackError)


def test_a_guard_covers_its_own_nodes_and_no_others(device):
    model, features = torch.nn.Sequential(torch.nn.Upsample(5, None, "bilinear", False)), []
    model[0].register_forward_hook(lambda module, inputs, output: features.append(output * 2))
    guarded, x = guard(model), image(device, grad=True)
    with refuse(RESIZE + "_backward"):
        guarded(x)
        features[0].sum().backward()
        assert fallen() == {RESIZE + "_backward"}
        with pytest.raises(RuntimeError, match=REFUSED):
            guarded(resize(x)).sum().backward()
