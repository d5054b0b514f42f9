"""A healthy call is the plain call."""

import asyncio
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fallbackguard
from fallbackguard import enabled, guard

from ..support import RESIZE, Lambda, assert_same, fallen, image, output_of, python, resize, write


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def never(*args):
    raise AssertionError("nothing was refused")


WAYS = {
    "guard": guard,
    "guard with a substitute": lambda fn: guard(fn, cpu=never),
    "guard(model)": lambda fn: guard(Lambda(fn)),
    "scope": lambda fn: enabled()(fn),
}
each_way = pytest.mark.parametrize("way", WAYS)


def inner_gradient(a, b, log):
    if not (a.requires_grad and b.requires_grad):
        return a
    (found,) = torch.autograd.grad((a * b).sum(), a, create_graph=True, allow_unused=True)
    return found


def hooked(a, b, log):
    if a.requires_grad:
        a.register_hook(lambda g: log.append(g if g is None else g.tolist()))
    return a


def retained(a, b, log):
    if a.requires_grad:
        a.retain_grad()
    return a


# Each takes two 1x2x2x2 tensors. Sums of their small binary fractions are exact in any order.
STEPS = {
    "add": lambda a, b, log: a + b,
    "mul": lambda a, b, log: a * b,
    "transpose": lambda a, b, log: a.transpose(2, 3),
    "slice": lambda a, b, log: a[:, :1].expand_as(a),
    "chunks": lambda a, b, log: torch.cat(a.chunk(2, 1)[::-1], 1),
    "index": lambda a, b, log: a[:, [1, 1]],
    "flip": lambda a, b, log: a.flip(2),
    "detach": lambda a, b, log: a.detach(),
    "relu_": lambda a, b, log: a.relu_(),
    "add_": lambda a, b, log: a.add_(1),
    "mul_ on a view": lambda a, b, log: (a[0, 0].mul_(2), a)[1],
    "squeeze_": lambda a, b, log: a.squeeze_(0).unsqueeze_(0),
    "conv": lambda a, b, log: F.conv2d(a, b[0, :, :, :1, None], b[0, :, 0, 0]),
    "conv of itself": lambda a, b, log: F.conv2d(a, a).expand_as(a),
    "resize": lambda a, b, log: F.interpolate(a[:, :, :1], (2, 2), None, "bilinear", True),
    "pool": lambda a, b, log: F.avg_pool2d(a, 1),
    "max pool": lambda a, b, log: F.max_pool2d(a, 1, return_indices=True)[0],
    "Function": lambda a, b, log: Triple.apply(a),
    "inner grad": inner_gradient,
    "hook": hooked,
    "retain_grad": retained,
}
PASSES = ("backward", "retain", "grad", "penalty", "change")
places = st.integers(0, 99)
programs = st.tuples(
    st.lists(st.tuples(st.sampled_from(sorted(STEPS)), places, places), min_size=1, max_size=7),
    st.lists(places, min_size=1, max_size=3),
    st.lists(st.tuples(st.sampled_from(PASSES), places), min_size=1, max_size=3),
)


def observe(program, wrap, around, device):
    """Everything that the program can see, or the kind of error that it ends in."""
    steps, returned, passes = program
    log, values = [], []
    leaves = [(torch.arange(8.0).double() * n % 5 - 2).view(1, 2, 2, 2) for n in (1, 3)]
    leaves = [(leaf / 2).to(device).requires_grad_() for leaf in leaves]
    arguments = [leaves[0], leaves[0] * leaves[1], leaves[1] + 0]

    def fn(*given):
        log.append([a is b for a, b in zip(given, arguments)])
        values.extend(given)
        for name, a, b in steps:
            values.append(STEPS[name](values[~a % len(values)], values[b % len(values)], log))
        return [values[~place % len(values)] for place in returned]

    def run():
        outputs = wrap(fn)(*arguments)
        log.append([(y.tolist(), y.requires_grad, y.is_leaf, y.stride()) for y in outputs])
        log.append([[y is value for value in arguments] for y in outputs])
        for kind, place in passes:
            y = outputs[place % len(outputs)]
            if kind == "change":
                y.mul_(2)
            elif kind in ("backward", "retain"):
                (y * 2).sum().backward(retain_graph=kind == "retain")
            else:
                again = kind == "penalty"
                (g,) = torch.autograd.grad((y * y).sum(), leaves[0], create_graph=again)
                log.append(g.tolist())
                if again:
                    (g.pow(2).sum() + y.sum()).backward()
            kept = [t for t in leaves + values if t.is_leaf or getattr(t, "retains_grad", False)]
            log.append([t.grad if t.grad is None else t.grad.tolist() for t in kept])

    try:
        around(run)()
    except RuntimeError as error:
        assert not isinstance(error, fallbackguard.FallbackError)
        log.append("modified" if "modified by an inplace" in str(error) else "error")
    return log


def same(fn):
    return fn


@settings(max_examples=300)
@given(programs)
def test_autograd_programs_see_no_difference(device, program):
    plain = observe(program, same, same, device)
    for way, wrap in WAYS.items():
        assert observe(program, wrap, same, device) == plain, way
    assert observe(program, same, enabled(), device) == plain, "both passes in a scope"
    assert not fallen()


@each_way
def test_a_parameter_is_the_caller_s_own(device, way):
    def step(p, state):
        p.data = p.data - p.gain * p.grad
        state["h"] = p * 2
        return state

    p, state = nn.Parameter(torch.tensor([2.0]).to(device)), {}
    p.gain = 0.5
    p.sum().backward()
    assert WAYS[way](step)(p, state) is state
    assert p.item() == 1.5 and state["h"].grad_fn.next_functions[0][0].variable is p


@each_way
def test_a_gradient_penalty_through_in_place_activations(device, way):
    net = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(2, 1, 1))
    net, x = net.to(device), image(device, grad=True)

    def penalty(fn):
        (slope,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.pow(2).sum(), [net[0].weight, net[3].weight])

    assert_same(penalty(WAYS[way](lambda x: net(x))), penalty(net))


@each_way
def test_a_backward_pass_frees_what_it_would(device, way):
    made = []

    def fn(x):
        y = (x * 2).detach()
        made.append(weakref.ref(y))
        return F.conv2d(y, x[:, :, :1, :1])

    fn = WAYS[way](fn)
    loss = fn(image(device, grad=True)).sum()
    loss.backward()
    gc.collect()
    assert made[0]() is None


def test_an_object_that_keeps_its_guarded_result_is_collected(device):
    class Keeper:
        def run(self, x):
            self.last = x * 2
            return self.last

    keeper = Keeper()
    guard(keeper.run)(image(device, grad=True))
    gone = weakref.ref(keeper)
    del keeper
    gc.collect()
    assert gone() is None


def test_a_guard_prints_as_what_it_holds():
    net = nn.Linear(2, 2)
    assert str(nn.Sequential(guard(net))) == str(nn.Sequential(net))
    assert repr(guard(resize)) == repr(resize)


def test_torch_s_functions_describe_themselves_as_before():
    def described():
        functions = (torch.cat, torch.Tensor.add, F.softplus, torch.Tensor.__getitem__)
        fields = ("__name__", "__qualname__", "__doc__", "__module__")
        return [(repr(f), hash(f), [getattr(f, n, None) for n in fields]) for f in functions]

    before = described()
    with enabled(force=[RESIZE]):
        assert described() == before


@pytest.mark.parametrize("how", ["scope", "enable", "guard", "run"])
@pytest.mark.slow
def test_finalizers_run_at_exit(tmp_path, how):
    script = write(
        tmp_path / "script.py",
        """
        import sys, torch, fallbackguard

        class Log:
            def __del__(self, ones=torch.ones):
                print("closed", ones(2).sum().item())

        log, x = Log(), torch.ones(2, requires_grad=True)
        if sys.argv[1] == "scope":
            with fallbackguard.enabled():
                x.sum().backward()
        if sys.argv[1] == "enable":
            fallbackguard.enable()
        if sys.argv[1] == "guard":
            double = fallbackguard.guard(lambda x: x * 2)
            y = fallbackguard.guard(torch.nn.Linear(2, 2))(double(x))
        """,
    )
    if not output_of(script, "plain"):
        pytest.skip("this torch keeps a script's globals alive by itself")
    start = ("-m", "fallbackguard", "run") if how == "run" else ()
    done = python(*start, script, how)
    assert done.stdout == "closed 2.0\n" and "Error" not in done.stderr, done.stderr


@each_way
@pytest.mark.filterwarnings("ignore")
def test_a_module_s_backward_hook_sees_its_input_s_gradient(device, way):
    pool, x, seen = nn.MaxPool2d(2), image(device, grad=True), []
    pool.register_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
    WAYS[way](lambda x: pool(x))(x).sum().backward()
    assert_same(seen, [x.grad])


def test_an_argument_that_cannot_be_read_does_not_stop_a_healthy_call(tmp_path):
    import numpy

    gone = nn.Identity()
    arguments = [numpy.zeros(2, [("day", "datetime64[D]")]), [weakref.proxy(gone)]]
    del gone
    with open(write(tmp_path / "lines", "a\nb\n")) as file:
        next(file)
        assert guard(lambda *given: len(given))(file, *arguments) == 3


def test_a_guarded_async_generator_is_sent_its_values():
    @guard
    async def echo():
        yield (yield "ready")

    async def talk():
        replies = echo()
        found = [await replies.asend(None), await replies.asend("hello")]
        await replies.aclose()
        return found

    loop = asyncio.new_event_loop()
    assert loop.run_until_complete(talk()) == ["ready", "hello"]
    loop.close()


@each_way
@pytest.mark.filterwarnings("ignore")
def test_batch_norm_s_hook_and_a_swapped_weight_act_as_usual(device, way):
    def run(wrap):
        torch.manual_seed(0)
        norm, x, seen = nn.BatchNorm2d(3).to(device), image(device, grad=True), []
        norm.register_backward_hook(lambda module, inputs, outputs: seen.extend(inputs))
        loss = wrap(lambda x: norm(x))(x).pow(3).sum()
        norm.weight.data = norm.weight.data * 3
        loss.backward()
        return [x.grad, *seen]

    assert_same(run(WAYS[way]), run(same), 0)


@each_way
def test_second_order_training(device, way):
    x, labels = image(device, 4, 5), torch.arange(4).to(device)

    def loss_of(weight):
        return F.cross_entropy(F.layer_norm(x * weight, (5,)), labels) / 10

    def run(loss_of):
        weight = start = x[0].clone().requires_grad_()
        for _ in range(3):
            weight = weight - torch.autograd.grad(loss_of(weight), weight, create_graph=True)[0]
        return torch.autograd.grad(loss_of(weight), start)

    assert_same(run(WAYS[way](loss_of)), run(loss_of), 1e-3)
