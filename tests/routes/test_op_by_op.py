"""A guarded callable that stays on the GPU, with each op in it guarded."""

import copy
import functools

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fallbackguard
from fallbackguard import FallbackError, guard
from fallbackguard.testing import refuse

from ..rescue.kinds import out_of_resources
from ..rescue.test_snapshot import REFUSED, UNDONE, outcome
from ..support import RESIZE, Lambda, assert_same, image, needs_second_device, resize

each_order = pytest.mark.parametrize(
    "prefer", [pytest.param(None, marks=needs_second_device), "gpu"]
)
can_switch_compiler = pytest.mark.skipif(
    not hasattr(getattr(torch, "compiler", None), "set_stance"),
    reason="this torch cannot switch its compiler off",
)


def rows():
    return [(record.op, record.route, record.calls) for record in fallbackguard.report()]


def network(device, *first):
    return nn.Sequential(*first, nn.Conv2d(3, 3, 1), Lambda(resize), nn.Conv2d(3, 2, 1)).to(device)


SHAPES = {
    "closure": lambda model, x: (lambda x: model(x), (x,)),
    "argument": lambda model, x: (lambda model, x: model(x), (model, x)),
    "no tensor among its arguments": lambda model, x: (lambda path: model(x), ("a.png",)),
    "helper": lambda model, x: (lambda x, run=lambda y: model(y): run(x), (x,)),
}


@each_order
@pytest.mark.parametrize("shape", SHAPES)
def test_a_function_that_calls_a_model_is_rescued_and_then_runs_once(device, shape, prefer):
    model, x, calls = network(device), image(device), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    fn, args = SHAPES[shape](model, x)
    healthy, predict = fn(*args), guard(fn, name="predict", prefer=prefer)
    with refuse(RESIZE) as refused:
        assert_same(predict(*args), healthy)
        count, calls[:] = refused.count, []
        assert_same(predict(*args), healthy)
    assert (refused.count, len(calls)) == (count, 1)
    assert rows() == [("predict", prefer or "cpu", 2)] and not fallbackguard.report().failures


@each_order
def test_a_training_step_moves_the_model_just_once(device, prefer):
    def train(model, wrap):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @wrap
        def step(x):
            optimizer.zero_grad()
            F.dropout(model(x)).pow(2).mean().backward()
            optimizer.step()

        torch.manual_seed(1)
        step(x), step(x)
        return list(model.state_dict().values())

    model, x = network(device, nn.BatchNorm2d(3)), image(device)
    healthy = train(copy.deepcopy(model), lambda fn: fn)
    with refuse(RESIZE):
        assert_same(train(model, guard(prefer=prefer)), healthy, 1e-4)


class Stateful(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.register_buffer("state", torch.ones(1))
        self.steps, self.change = 0, change
        self.gain, self.frames, self.last, self.table = 1.0, [], None, numpy.ones(1)

    def forward(self, x):
        self.change(self, x)
        return x * self.state + self.steps


CHANGES = {
    "in place": lambda self, x: self.state.add_(1),
    "through data": lambda self, x: self.state.data.add_(1),
    "rebinding": lambda self, x: setattr(self, "state", self.state + 1),
    "counter": lambda self, x: setattr(self, "steps", self.steps + 1),
    "float": lambda self, x: setattr(self, "gain", self.gain / 2),
    "cache": lambda self, x: self.frames.append(x * 1),
    "array": lambda self, x: self.table.__iadd__(1),
    "last frame": lambda self, x: setattr(self, "last", x),
    "read and replaced": lambda self, x: setattr(self, "state", self.state * 0 + 2),
}


@needs_second_device
@pytest.mark.parametrize("prefer", [None, "gpu"])
@pytest.mark.parametrize("change", CHANGES)
def test_state_that_the_attempt_had_moved_on_is_an_error(device, change, prefer):
    model = network(device, Stateful(CHANGES[change]))
    with refuse(RESIZE), pytest.raises(FallbackError, match=r"twice.*guard\(model\)"):
        guard(lambda x: model(x), prefer=prefer)(image(device))


@needs_second_device
@pytest.mark.parametrize("change", ["in place", "counter", None])
def test_so_is_that_of_a_model_that_only_a_cache_leads_to(device, change):
    first = nn.BatchNorm2d(3) if change is None else Stateful(CHANGES[change])
    get_model = functools.lru_cache(maxsize=None)(
        lambda: network(device, nn.Conv2d(3, 3, 1), first)
    )
    x, predict = image(device), guard(lambda x: get_model()(x))
    healthy = copy.deepcopy(get_model())
    expected = healthy(x)
    with refuse(RESIZE):
        if change is None:  # A norm's statistics are put back instead.
            assert_same(predict(x), expected)
            assert_same(list(get_model().buffers()), list(healthy.buffers()))
        else:
            with pytest.raises(FallbackError, match="twice"):
                predict(x)


@needs_second_device
def test_a_rerun_that_has_written_to_the_gpu_is_not_followed_by_another_route(device):
    step, x = torch.zeros(1).to(device), image(device)
    fn = guard(lambda x, count: x * step.add_(1) if count else resize(x))
    with refuse(RESIZE):
        fn(x, 0)
        with pytest.raises(FallbackError):
            fn(x, 1)
    assert step.item() == 1


@needs_second_device
def test_a_model_s_lazy_cache_stays_on_the_gpu(device):
    model, x, made = network(device), image(device), {}

    @guard
    def predict(x):
        y = resize(x)
        return model(y + made.setdefault("grid", torch.ones(1, 1, 1, 9, device=y.device)))

    with refuse(RESIZE):
        assert_same(predict(x), predict(x))
    assert made["grid"].device == x.device


@needs_second_device
def test_strict_s_cure_is_the_decisions_file(device):
    model = network(device)
    with refuse(RESIZE), pytest.raises(FallbackError, match="strict=True.*decisions=") as caught:
        guard(lambda x: model(x), strict=True)(image(device))
    assert "force=" not in str(caught.value)


@each_order
@pytest.mark.parametrize("change", CHANGES)
def test_state_that_moves_on_after_the_failure_is_no_obstacle(device, change, prefer):
    model, x = nn.Sequential(network(device), Stateful(CHANGES[change]).to(device)), image(device)
    healthy = copy.deepcopy(model)(x)
    with refuse(RESIZE):
        assert_same(guard(lambda x: model(x), prefer=prefer)(x), healthy)


@each_order
def test_nor_is_a_cache_that_is_filled_again(device, prefer):
    model, x, features = network(device), image(device), {}
    model[0].register_forward_hook(lambda module, given, out: features.update(first=out))
    healthy = model(x)
    with refuse(RESIZE):
        assert_same(guard(lambda x: model(x), prefer=prefer)(x), healthy)


@pytest.mark.parametrize("name", [*UNDONE, *REFUSED])
def test_a_changed_argument_gives_the_right_answer_or_an_error(device, name):
    (make, use), x = {**UNDONE, **REFUSED}[name], image(device)
    healthy, _ = outcome(make, use, x, lambda fn: fn)
    with refuse(RESIZE):
        if name in REFUSED:
            with pytest.raises(FallbackError):
                outcome(make, use, x, guard(prefer="gpu"))
        else:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("threading.active_count", lambda: 1)
                assert_same(outcome(make, use, x, guard(prefer="gpu"))[0], healthy)


def test_an_op_that_is_excluded_inside_leaves_the_call_to_the_cpu(device):
    x = image(device)
    with refuse(RESIZE):
        guard(resize, prefer="gpu", exclude=[RESIZE])(x)
    assert rows() == [("resize", "cpu", 1)] and not fallbackguard.report().failures


@needs_second_device
def test_the_decisions_file_allows_it_under_strict(device, tmp_path):
    model, x = network(device), image(device)
    healthy = model(x)
    for strict in (False, True):
        fallbackguard.reset()
        with refuse(RESIZE):
            predict = guard(lambda x: model(x), decisions=tmp_path / "d.json", strict=strict)
            assert_same(predict(x), healthy)


def compiled_forms():
    def compiled(target):
        return torch.compile(target, backend=out_of_resources)

    def in_place():
        model = Lambda(torch.sin)
        model.compile(backend=out_of_resources)
        return model

    return {
        "module": lambda: compiled(Lambda(torch.sin)),
        "submodule": lambda: nn.Sequential(compiled(Lambda(torch.sin))),
        "compiled in place": in_place,
        "function in a module": lambda: Lambda(compiled(lambda x: x.sin())),
        "function": lambda: compiled(lambda x: x.sin()),
    }


@can_switch_compiler
@pytest.mark.parametrize("form", compiled_forms())
def test_compiled_code_that_is_out_of_resources_runs_uncompiled(form):
    x, model = torch.rand(3), compiled_forms()[form]()
    guarded = guard(model)
    assert_same([guarded(x), guarded(x)], [x.sin()] * 2)
    assert [row[1:] for row in rows()] == [("gpu", 2)]
    with pytest.raises(RuntimeError, match="out of resource"):  # The compiler is on again.
        model(x)


@can_switch_compiler
def test_a_compiled_backward_s_cure_names_nothing_of_torch_s_own():
    from torch._dynamo.backends.common import aot_autograd

    backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=out_of_resources)
    x, fn = torch.rand(3, requires_grad=True), torch.compile(lambda x: x.sin(), backend=backend)
    for wrap in (guard, fallbackguard.enabled()):
        with pytest.raises(FallbackError, match="force_eager") as caught, fallbackguard.enabled():
            wrap(fn)(x).sum().backward()
        assert "CompiledFunction" not in str(caught.value)
    with torch.compiler.set_stance("force_eager"), fallbackguard.enabled():
        assert_same(torch.autograd.grad(fn(x).sum(), x), [x.cos()])
