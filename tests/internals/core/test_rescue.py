"""Each turn that a rescue can take, through the fast path and through the whole of `run`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fallbackguard
from fallbackguard import FallbackError, enabled
from fallbackguard._core.last_error import last_error
from fallbackguard._core.ops import op_for
from fallbackguard._cpu import rng, round_trip
from fallbackguard._intercept.patches import table
from fallbackguard._substitutes.registry import GPU_SUBSTITUTES, GpuSubstitute
from fallbackguard.testing import _simulated_cuda, refuse

from ...support import REFUSED, RESIZE, assert_same, fallen, has_modes, image, resize

# Naming an op in any option sends it the long way.
each_path = pytest.mark.parametrize("long_way", [False, True], ids=["fast path", "run"])


@pytest.fixture
def kernel(long_way):
    """Puts a function underneath one op, as its kernel."""

    def put(name, behave):
        def change(op):
            def fn(*args, **kwargs):
                return behave(lambda: op.fn(*args, **kwargs), *args)

            return op._replace(fn=fn) if op.name == name else op

        if long_way:
            with enabled(exclude=[name]):
                pass
        table.put_underneath(change)

    with refuse("nothing"):
        yield put


def raising(run, *args):
    raise RuntimeError(REFUSED)


def unchecked(run, *args):
    return _simulated_cuda.zero_the_output(run())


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
    assert _simulated_cuda.runtime.pending and not fallen()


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
        _simulated_cuda.runtime.pending = True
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
def test_the_attempt_s_change_to_the_rng_state_is_undone(device, kernel):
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
    monkeypatch.setattr(rng, "_HAS_OFFSET", False)
    for device, generator in (("cuda:1", every[1]), ("cuda", every[0])):
        setter, _ = rng.save(op_for("aten::rand", torch.rand), (3,), {"device": device})
        assert setter.__self__ is generator


@each_path
def test_a_gpu_substitute_is_not_tried_when_memory_has_run_out(device, kernel):
    def out_of_memory(run, *args):
        raise RuntimeError("CUDA out of memory.")

    kernel(RESIZE, out_of_memory)
    with enabled(also=["oom"], prefer="gpu"):
        resize(image(device))
    assert [record.route for record in fallbackguard.report()] == ["cpu"]


@each_path
def test_an_output_that_the_attempt_had_written_does_not_matter(device, kernel):
    x, out, garbage = image(device), image(device), [1, 2]
    kernel("cumsum", lambda run, *args: raising(run().fill_(garbage.pop())))
    with enabled():
        torch.cumsum(x, 1, out=out)
    assert_same(out[:, 1], x[:, 0] + x[:, 1])


@each_path
def test_an_argument_that_the_attempt_had_reshaped_is_not_rerun(device, kernel):
    kernel("add_", lambda run, x, *args: raising(x.transpose_(0, 1)))
    with pytest.raises(FallbackError, match="changes its input"), enabled():
        image(device).add_(1)


def test_a_decided_op_reads_every_runtime_s_last_error_first(device, monkeypatch):
    x = image(device)
    with refuse("nothing"), pytest.raises(FallbackError, match="before flip"), enabled(
        force="flip"
    ):
        monkeypatch.setattr(last_error, "is_set", False)  # As if the error were in another runtime.
        _simulated_cuda.runtime.pending = True
        x.flip(1)


@pytest.mark.skipif(not has_modes(), reason="needs dispatch modes")
def test_an_op_that_autograd_has_recorded_is_not_recorded_again(device, monkeypatch):
    x, recording, rerun = image(device, grad=True), [], round_trip.rerun
    monkeypatch.setattr(
        round_trip, "rerun", lambda *a: recording.append(torch.is_grad_enabled()) or rerun(*a)
    )
    with refuse(RESIZE + "_backward"), enabled():
        torch.autograd.grad(resize(x).pow(2).sum(), x, create_graph=True)
    assert recording == [False]


@each_path
def test_a_checkpoint_sees_the_same_tensors_saved_in_both_passes(device, kernel, monkeypatch):
    hooks = getattr(torch._C, "_autograd", None)
    if not (has_modes() and hasattr(hooks, "_top_saved_tensors_default_hooks")):
        pytest.skip("this torch does not tell when checkpointing counts saved tensors")
    monkeypatch.setattr(torch, "lazy", object(), raising=False)  # It looks for the device's module.
    x, options = image(device, grad=True), {"use_reentrant": False, "preserve_rng_state": False}
    healthy = torch.autograd.grad(x.exp().sin().sum(), x)
    kernel("exp", lambda run, *args: raising(run()))
    with enabled():
        y = checkpoint(lambda x: x.exp().sin(), x, **options)
        assert_same(torch.autograd.grad(y.sum(), x), healthy)


@pytest.mark.parametrize("broken", ["accepts", "compute"])
def test_a_gpu_substitute_that_raises_is_logged_once(device, monkeypatch, log, broken):
    sound = GpuSubstitute(accepts=lambda x: True, compute=lambda x: x * -1)
    monkeypatch.setitem(GPU_SUBSTITUTES, "aten::neg", sound._replace(**{broken: lambda x: [][0]}))
    x = image(device)
    with enabled(force=["neg"], prefer="gpu"):
        assert_same([x.neg(), x.neg()], [x * -1] * 2)
    (event,) = [e for e in log if e["extra"]["fallbackguard"]["event"] == "route_failed"]
    assert "neg" in event["message"] and "IndexError: " in event["message"]
    assert fallbackguard.report()[0].route == "cpu"


def test_a_mistake_in_the_arguments_is_not_logged_as_the_substitute_s(device, monkeypatch, log):
    substitute = GpuSubstitute(accepts=lambda x, dim: True, compute=lambda x, dim: x.size(dim))
    monkeypatch.setitem(GPU_SUBSTITUTES, "aten::flip", substitute)
    with enabled(force=["flip"], prefer="gpu"), pytest.raises(IndexError):
        image(device).flip(9)
    assert not log
