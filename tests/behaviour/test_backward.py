import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from ..support import (
    REFUSED,
    RESIZE,
    Lambda,
    assert_same,
    fallen,
    has_modes,
    image,
    needs_torch,
    new_op,
    resize,
)

BACKWARD = RESIZE + "_backward"


def grid_sample(x):
    return F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)


# The layer, its op, and its backward op with dispatch modes.
LAYERS = {
    "resize": (lambda: Lambda(resize), RESIZE, BACKWARD),
    "unfold": (lambda: nn.Unfold(2), "im2col", "col2im"),
    "convolution": (lambda: nn.Conv2d(4, 2, 3, dilation=2), "conv2d", "convolution_backward"),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), "conv2d", "convolution_backward"),
    "max pooling": (lambda: nn.MaxPool2d(2), "max_pool2d", "max_pool2d_with_indices_backward"),
    "average pooling": (lambda: nn.AvgPool2d(2), "avg_pool2d", "avg_pool2d_backward"),
    "grid sampling": (lambda: Lambda(grid_sample), "grid_sampler", "grid_sampler_2d_backward"),
}


def gradients(model, x, how="backward"):
    """The gain's gradient arrives before the layer's backward fails, so a retry would double it."""
    model = copy.deepcopy(model)
    loss = model(x).pow(2).mean()
    if how == "grad":
        return torch.autograd.grad(loss, list(model.parameters()))
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def around(layer, device):
    return nn.Sequential(
        nn.Conv1d(3, 4, 1), Lambda(lambda x: x.view(2, 4, 6, 6)), layer, nn.PReLU()
    ).to(device)


@pytest.mark.parametrize("how", ["backward", "grad"])
@pytest.mark.parametrize("refused", ["forward", "backward", "both"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_whichever_pass_is_refused(device, name, refused, how):
    make, forward, backward = LAYERS[name]
    backward = backward if has_modes() else forward + "_backward"
    ops = {"forward": [forward], "backward": [backward], "both": [forward, backward]}[refused]
    model, x = around(make(), device), image(device, 2, 3, 36)
    healthy = gradients(model, x, how)
    with refuse(*ops) as refusals:
        with pytest.raises(RuntimeError, match="too many resources"):
            gradients(model, x, how)
        with enabled():
            assert_same(gradients(model, x, how), healthy, 1e-4)
            count = refusals.count
            assert_same(gradients(model, x, how), healthy, 1e-4)
            assert refusals.count == count
    assert ops[0] in fallen() <= set(ops)


@pytest.mark.parametrize("what", ["function", "module"])
def test_a_guard_covers_a_backward_pass_outside_any_scope(device, what):
    x = image(device, 2, 3, 36)
    plain = around(Lambda(resize), device)
    model = guard(plain) if what == "module" else copy.deepcopy(plain)
    if what == "function":
        model[2].fn = guard(resize)
    healthy = gradients(plain, x)
    with refuse(BACKWARD):
        assert_same(gradients(model, x), healthy)
    assert fallen() == {BACKWARD}


def test_a_guarded_function_s_closure_keeps_its_gradient(device):
    x, weight = image(device, grad=True), image(device, 9, grad=True)

    def fn(x):
        return resize(x) * weight

    healthy = torch.autograd.grad(fn(x).sum(), [x, weight])
    assert_same(torch.autograd.grad(guard(fn)(x).sum(), [x, weight]), healthy)


def test_hooks_fire_once_and_related_inputs_count_once(device):
    def run(fn):
        x, seen = torch.arange(120.0).view(2, 3, 4, 5).to(device).requires_grad_(), []
        y = x * 2
        y.register_hook(seen.append)
        fn(x, y, y).relu_().sum().backward()
        return [x.grad] + seen

    def fn(a, b, c):
        return resize(a + b * 3 + c)

    healthy = run(fn)
    assert_same(run(guard(fn)), healthy)
    with refuse(BACKWARD):
        assert_same(run(guard(fn)), healthy)


def test_an_input_may_change_after_a_healthy_guarded_call(device):
    def run(fn):
        x = torch.ones(2, 3, 4, 5).to(device).requires_grad_()
        y = x * 2
        out = fn(y)
        y.mul_(3)
        return torch.autograd.grad(out.sum() + y.sum(), x)

    assert_same(run(guard(resize)), run(resize))


def test_the_graph_is_freed_and_retained_as_usual(device):
    x = image(device, grad=True)
    loss = guard(lambda x: resize(x).exp())(x).sum()
    loss.backward(retain_graph=True)
    once = x.grad.clone()
    loss.backward()
    assert_same(x.grad, once * 2)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_random_function_keeps_its_random_numbers_when_its_backward_is_refused(device):
    x = image(device, grad=True)

    def run(fn):
        torch.manual_seed(1)
        return torch.autograd.grad(fn(x).sum(), x)

    def noisy(x):
        return F.dropout(resize(x))

    healthy = run(noisy)
    with refuse(BACKWARD):
        assert_same(run(guard(noisy)), healthy)


@pytest.mark.parametrize("op", [RESIZE, BACKWARD])
def test_double_backward(device, op):
    x = image(device, grad=True)

    def penalty():
        (first,) = torch.autograd.grad(resize(x * x).pow(2).sum(), x, create_graph=True)
        return torch.autograd.grad(first.pow(2).sum(), x)

    healthy = penalty()
    with refuse(op), enabled():
        assert_same(penalty(), healthy, 1e-4)


@pytest.mark.parametrize("op", [RESIZE, BACKWARD, "mul"])
@pytest.mark.parametrize("options", [{"use_reentrant": True}, {"use_reentrant": False}])
def test_checkpointing(device, op, options, monkeypatch):
    counted = hasattr(getattr(torch._C, "_autograd", None), "_top_saved_tensors_default_hooks")
    if not options["use_reentrant"] and not (counted and has_modes()):
        pytest.skip("this torch does not tell when checkpointing counts saved tensors")
    if device.type == "lazy":
        # Checkpointing looks for the device's module, and its generator.
        monkeypatch.setattr(torch, "lazy", object(), raising=False)
        options = dict(options, preserve_rng_state=False)
    x = image(device)

    def run():
        leaf = x.clone().requires_grad_()
        extra = options if hasattr(torch, "compile") else {}
        checkpoint(lambda y: resize(y.sin() * y).exp(), leaf, **extra).sum().backward()
        return leaf.grad

    healthy = run()
    with refuse(op), enabled():
        assert_same([run(), run()], [healthy] * 2, 1e-4)
    assert op in fallen()


def test_a_backward_op_out_of_reach_is_rescued_or_names_the_cure(device):
    x = image(device, grad=True)
    (healthy,) = torch.autograd.grad(x.sigmoid().sum(), x)
    with refuse("sigmoid_backward"):
        if not has_modes():
            with pytest.raises(
                FallbackError, match=r"step of sigmoid.*force=\['sigmoid'"
            ), enabled():
                x.sigmoid().sum().backward()
        with enabled(force=[] if has_modes() else ["sigmoid"]):
            assert_same(torch.autograd.grad(x.sigmoid().sum(), x)[0], healthy)


@needs_torch(torch, "func")
def test_function_transforms(device):
    if device.type == "lazy":
        pytest.skip("the simulated device does not work under torch.func")
    x = image(device, 3, 2, 3, 4, 5)
    fn = torch.func.vmap(torch.func.grad(lambda y: resize(y).pow(2).sum()))
    healthy = fn(x)
    with enabled(force=[RESIZE]):
        assert_same(fn(x), healthy, 1e-4)


def test_a_guarded_function_may_checkpoint(device):
    x, weight = image("cpu", grad=True), image("cpu", 5, grad=True)
    extra = {"use_reentrant": True} if hasattr(torch, "compile") else {}
    guard(lambda x: checkpoint(lambda y: y * weight, x, **extra))(x).sum().backward()
    assert_same(weight.grad, x.sum((0, 1, 2)))


def test_changing_a_saved_output_in_place_stays_an_error(device):
    out = guard(lambda x: x.exp())(image(device, grad=True))
    out.unsqueeze_(0).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.skipif(
    not hasattr(torch, "get_autocast_dtype"), reason="this torch.cond has no backward"
)
def test_a_higher_order_op_in_a_healthy_backward_pass():
    x = torch.ones(2, requires_grad=True)
    with enabled():
        out = torch.cond(x.sum() > 0, lambda x: x * 3, lambda x: x * 5, (x,))
        assert torch.autograd.grad(out.sum(), x)[0].tolist() == [3, 3]


@pytest.mark.skipif(not hasattr(torch, "compile"), reason="needs torch 2")
@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_s_own_ops_do_not_call_a_subclass_s_torch_function(create_graph):
    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return super().__torch_function__(func, types, args, kwargs)

    seen, x = [], torch.ones(2, requires_grad=True)
    out = torch.mul(x, torch.ones(2).as_subclass(Noting)).as_subclass(torch.Tensor).sum()
    with enabled():
        del seen[:]
        torch.autograd.grad(out, x, create_graph=create_graph)
    assert not [name for name in seen if "aten" in name]


def test_a_step_made_of_products_and_views_is_rescued_whatever_is_refused(device):
    if not has_modes():
        pytest.skip("old torch rescues only some backward steps")
    x = (torch.rand(2, 3, 3) + 3 * torch.eye(3)).to(device).requires_grad_()
    healthy, out = torch.autograd.grad(x.inverse(), x, x), x.inverse()
    with refuse("*"), enabled():
        found = torch.autograd.grad(out, x, x)
    assert_same(found, healthy)


def test_reflection_padding_is_isolated_whichever_builtin_it_ends_in(device):
    if has_modes():
        pytest.skip("only old torch isolates its own ops")
    x = image(device, grad=True)
    with enabled():
        out = torch.nn.functional.pad(x, (1, 1, 1, 1), "reflect")
    assert "FallbackGuard" in type(out.grad_fn).__name__


@needs_torch(getattr(torch, "library", None), "custom_op")
def test_an_extension_s_out_argument_survives_the_backward_pass(device):
    class Into(torch.autograd.Function):
        backward = staticmethod(lambda ctx, gradient: (gradient * 2, None))

        @staticmethod
        def forward(ctx, x, out):
            ctx.mark_dirty(out)
            return out.copy_(x * 2)

    into = new_op("backward_tests", "into(Tensor x, Tensor out) -> Tensor", Into.apply)
    x, out = image(device, 3, grad=True), image(device, 3)
    with enabled():
        assert into(x, out) is out
        out.sum().backward()
    assert_same([out, x.grad], [x * 2, torch.full_like(x, 2)])


def backward_of(fn, device):
    fn(image(device, grad=True)).sum().backward()


def test_a_guard_s_options_hold_in_its_backward_pass(device):
    with refuse(RESIZE + "_backward") as refused:
        backward_of(guard(resize, force=["resize_backward"]), device)
        assert refused.count == 0 and fallen() == {RESIZE + "_backward"}
        with pytest.raises(
            FallbackError, match=r"strict=True.*force=\['upsample_bilinear2d_backward'\]"
        ):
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
