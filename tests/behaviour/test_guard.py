import copy
import functools
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

import fallbackguard
from fallbackguard import FallbackError, guard
from fallbackguard.testing import refuse

from ..support import REFUSED, RESIZE, assert_same, fallen, image, resize


@guard
def bare(x: torch.Tensor, gain: float = 2.0) -> torch.Tensor:
    """Resize and scale."""
    return resize(x) * gain


class Holder:
    def __init__(self, gain):
        self.gain = gain

    @guard
    def method(self, x):
        return resize(x) * self.gain

    @guard
    @classmethod
    def outer_class(cls, x):
        return resize(x) * 2

    @classmethod
    @guard
    def inner_class(cls, x):
        return resize(x) * 2

    @guard
    @staticmethod
    def outer_static(x):
        return resize(x) * 2

    @staticmethod
    @guard
    def inner_static(x):
        return resize(x) * 2

    def __call__(self, x):
        return resize(x) * self.gain

    def plain(self, x):
        return resize(x) * self.gain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        return resize(self.conv(x))

    def predict(self, x):
        return self.forward(x)


class GuardedForward(Net):
    @guard
    def forward(self, x):
        return resize(self.conv(x))


@guard
class GuardedClass(Net):
    pass


def doubled(x, gain=2):
    return resize(x) * gain


FUNCTIONS = {
    "function": lambda: bare,
    "with options": lambda: guard(name="mine")(doubled),
    "lambda": lambda: guard(lambda x: resize(x) * 2),
    "wrapped lambda": lambda: guard(functools.lru_cache(maxsize=0)(lambda x: resize(x) * 2)),
    "partial": lambda: guard(functools.partial(doubled, gain=2)),
    "method": lambda: Holder(2).method,
    "method on the class": lambda: functools.partial(Holder.method, Holder(2)),
    "bound method": lambda: guard(Holder(2).plain),
    "callable object": lambda: guard(Holder(2)),
    **{
        name: functools.partial(getattr, Holder, name)
        for name in ("outer_class", "inner_class", "outer_static", "inner_static")
    },
    "static on an instance": lambda: Holder(2).outer_static,
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_each_kind_of_function_is_rescued_and_then_skips_the_gpu(device, kind):
    fn, x = FUNCTIONS[kind](), image(device)
    healthy = doubled(x)
    assert_same(fn(x), healthy)
    with refuse(RESIZE) as refused:
        assert_same(fn(x), healthy)
        count = refused.count
        assert_same(fn(x), healthy)
        assert refused.count == count > 0
    assert [record.calls for record in fallbackguard.report()] == [2]


@pytest.mark.parametrize("kind", [kind for kind in FUNCTIONS if "lambda" not in kind])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda fn: pickle.loads(pickle.dumps(fn))]
)
def test_copies_stay_guarded(device, kind, clone):
    fn, x = clone(FUNCTIONS[kind]()), image(device)
    healthy = doubled(x)
    with refuse(RESIZE):
        assert_same(fn(x), healthy)


def test_a_builtin_is_rescued(device):
    x = image(device)
    healthy = torch.cumsum(x, 1)
    assert_same(guard(torch.cumsum, force=True)(x, 1), healthy)
    assert_same(guard(torch.Tensor.cumsum, force=True)(x, 1), healthy)
    assert fallen() == {"cumsum"}


def test_signature_and_docstring_survive():
    assert list(inspect.signature(bare).parameters) == ["x", "gain"]
    assert (bare.__name__, bare.__doc__) == ("bare", "Resize and scale.")
    assert list(inspect.signature(Holder(1).method).parameters) == ["x"]


def test_other_decorators_can_go_on_top():
    assert functools.wraps(bare)(lambda: None).__doc__ == "Resize and scale."
    assert "conv" in vars(guard(Net()))["_modules"]


def test_a_method_s_own_tensors_travel_too(device):
    holder, x = Holder(torch.full((9,), 2.0).to(device)), image(device)
    healthy = doubled(x)
    with refuse(RESIZE):
        assert_same(holder.method(x), healthy)
    assert holder.gain.device == x.device


MODULES = {
    "module": lambda net: guard(net),
    "chained": lambda net: guard(net).eval().float(),
    "its forward": lambda net: guard(net.forward),
    "forward through the guard": lambda net: guard(net).forward,
    "own method": lambda net: guard(net).predict,
    "submodule": lambda net: nn.Sequential(guard(net)),
    "deep copy": lambda net: copy.deepcopy(guard(net)),
    "saved": lambda net: saved_and_loaded(guard(net)),
}


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    trusting = "weights_only" in inspect.signature(torch.load).parameters
    return torch.load(file, **({"weights_only": False} if trusting else {}))


@pytest.mark.parametrize("kind", MODULES)
def test_on_a_module_only_the_failing_op_moves(device, kind):
    net, x = Net().to(device), image(device)
    healthy, model = net(x), MODULES[kind](net)
    with refuse(RESIZE):
        assert_same(model(x), healthy)
        with pytest.raises(RuntimeError, match=REFUSED):
            net(x)
    assert fallen() == {RESIZE} and net.conv.weight.device == x.device


@pytest.mark.parametrize("kind", [GuardedForward, GuardedClass])
def test_a_module_s_class_can_be_decorated(device, kind):
    net, x = kind().to(device), image(device)
    healthy = net(x)
    with refuse(RESIZE):
        for model in (net, copy.deepcopy(net), saved_and_loaded(net)):
            assert_same(model(x), healthy)
    assert fallen() == {RESIZE}


def test_a_guarded_module_is_the_same_module():
    net = Net()
    model = guard(net)
    assert isinstance(model, Net) and list(model.state_dict()) == list(net.state_dict())
    assert model.eval() is model and not net.training


def test_the_cpu_substitute_runs_on_copies_and_its_result_comes_back(device):
    x, seen = image(device), []

    def substitute(value):
        seen.extend([value, value + 1])
        return seen[-1]

    with refuse(RESIZE):
        result = guard(resize, cpu=substitute)(x)
    assert seen[0].device.type == "cpu" and seen[0] is not x and result is not seen[1]
    assert_same(result, x + 1)
    seen[1].zero_()
    assert_same(result, x + 1)


def test_the_cpu_substitute_outranks_a_rescue_inside(device):
    x = image(device)
    with refuse(RESIZE), fallbackguard.enabled():
        assert_same(guard(resize, cpu=torch.neg)(x), -x)
    assert fallen() == {"resize"}


def test_a_mode_does_not_condemn_another(device):
    fn, x = guard(resize), image(device)
    with refuse(RESIZE):
        fn(x, "bilinear")
        fn(x, "nearest")
    assert [record.calls for record in fallbackguard.report()] == [1]


def test_other_exceptions_pass_through_as_they_are(device):
    error = KeyError("mine")

    @guard
    def fn(x):
        raise error

    with pytest.raises(KeyError) as caught, fallbackguard.enabled():
        fn(image(device))
    assert caught.value is error and error.__context__ is None


def test_a_failed_rerun_shows_both_causes(device):
    def substitute(x):
        raise ValueError("no luck here either")

    with refuse(RESIZE), pytest.raises(FallbackError) as caught:
        guard(resize, cpu=substitute)(image(device))
    assert REFUSED in str(caught.value) and "ValueError: no luck here either" in str(caught.value)
    assert isinstance(caught.value, RuntimeError) and not fallen()


def test_the_failed_attempt_s_tensors_are_freed_before_the_rerun(device):
    import weakref

    scratch = []

    def fn(x):
        big = x + 1
        scratch.append(weakref.ref(big))
        return resize(big)

    with refuse(RESIZE):
        assert guard(fn, cpu=lambda x: scratch[0]() is None)(image(device)) is True


@pytest.mark.parametrize(
    "make, kind, words",
    [
        (lambda: guard(3), TypeError, "function or a module"),
        (lambda: guard(None), TypeError, "function or a module"),
        (lambda: guard(Holder), TypeError, "no class but"),
        (lambda: guard(resize, cpu=3), TypeError, "cpu="),
        (lambda: guard(Net(), force=True), TypeError, "describe one op"),
        (lambda: guard(resize, froce=True), TypeError, "unexpected keyword argument 'froce'"),
        (lambda: guard(torch.distributed.all_reduce), TypeError, "collective"),
    ],
)
def test_bad_arguments_name_the_cause(make, kind, words):
    with pytest.raises(kind, match=words):
        make()


class TestTheUsersGpuSubstitute:
    @staticmethod
    def substitute(x):
        TestTheUsersGpuSubstitute.devices.append(x.device)
        return x.clamp(min=0)

    @pytest.fixture(autouse=True)
    def fresh(self):
        TestTheUsersGpuSubstitute.devices = []

    @pytest.mark.parametrize("refused", [["relu"], ["relu", "clamp"]], ids=str)
    def test_it_runs_on_the_device_with_gradients(self, device, refused):
        x = (torch.rand(5) - 0.5).to(device).requires_grad_()
        guarded = guard(lambda x: x.relu(), gpu=self.substitute, name="mine")
        assert_same(guarded(x), x.relu())
        assert not self.devices
        with refuse(*refused):
            found = guarded(x)
        assert_same(found, x.relu())
        assert_same(*(torch.autograd.grad(out.sum(), x) for out in (found, x.relu())))
        assert self.devices == [x.device]
        assert {r.op: r.route for r in fallbackguard.report()}["mine"] == "gpu"

    @pytest.mark.parametrize("prefer, route", [(None, "gpu"), ("cpu", "cpu")])
    def test_it_comes_before_a_cpu_substitute_unless_the_cpu_is_preferred(
        self, device, prefer, route
    ):
        options = {"cpu": lambda x: x * 0, "gpu": self.substitute, "force": True, "prefer": prefer}
        found = guard(torch.relu, **options)(torch.ones(1).to(device))
        assert found.item() == (route == "gpu") and fallbackguard.report()[0].route == route

    def test_it_replaces_a_refused_backward_alone(self, device):
        class Relu(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.relu())

            @staticmethod
            def backward(ctx, gradient):
                raise RuntimeError("CUDA error: too many resources requested for launch")

        x = torch.tensor([-1.0, 2.0]).to(device).requires_grad_()
        guard(Relu.apply, gpu=self.substitute)(x).sum().backward()
        assert x.grad.tolist() == [0, 1] and self.devices == [x.device]

    def test_its_own_mistake_is_raised_as_it_is(self, device):
        with pytest.raises(ZeroDivisionError):
            guard(torch.relu, gpu=lambda x: 1 / 0, force=True)(torch.ones(1).to(device))
        with pytest.raises(TypeError, match="gpu= takes a function"):
            guard(torch.relu, gpu=True)


def test_a_function_with_nothing_on_the_gpu_needs_a_cpu_substitute():
    def raising(_):
        raise RuntimeError(REFUSED)

    with pytest.raises(FallbackError, match="none of its arguments"):
        guard(raising)(None)


def test_each_guarded_function_has_decisions_of_its_own(device):
    first, second = guard(resize, name="first"), guard(resize, name="second")
    x = image(device)
    with refuse(RESIZE):
        first(x)
    assert_same(second(x), resize(x))
    assert [record.calls for record in fallbackguard.report()] == [1]
    first(x)
    assert [record.calls for record in fallbackguard.report()] == [2]


@pytest.mark.parametrize("records_graph", [False, True])
def test_a_module_s_options_overrule_those_of_a_guarded_function_round_it(device, records_graph):
    layer = guard(nn.Upsample(scale_factor=2, mode="bilinear", align_corners=False), strict=False)
    step, x = guard(lambda x: layer(x), strict=True), image(device)
    with refuse(RESIZE), torch.set_grad_enabled(records_graph):
        result = step(x)
    assert_same(result, layer.__wrapped__(x))
    assert fallen() == {RESIZE}


@pytest.mark.filterwarnings("ignore")
def test_a_tool_that_looks_a_layer_up_by_its_type_finds_a_guarded_one():
    model = nn.Sequential(guard(nn.Linear(4, 4)), nn.ReLU())
    assert [type(each) in {nn.Linear} for each in model.modules()] == [False, True, False]
    if torch.backends.quantized.engine in ("fbgemm", "x86"):
        quantized = torch.quantization.quantize_dynamic(model, {nn.Linear})
        assert "DynamicQuantizedLinear" in str(quantized[0])
