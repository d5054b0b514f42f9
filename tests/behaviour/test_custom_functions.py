"""Custom autograd Functions whose backward kernel is refused, as a pybind11 extension's is."""

import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled, guard

from ..support import REFUSED, assert_same, fallen, image, in_a_rerun

attempts = []


class Product(torch.autograd.Function):
    refused = True

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a)
        ctx.other = b.detach()
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        if not in_a_rerun():
            attempts.append(1)
            raise RuntimeError("CUDA error: " + REFUSED)
        return gradient * ctx.other, gradient * ctx.saved_tensors[0]


SHAPES = {
    "alone": lambda product, a, b, c: product(a, b),
    "among other ops": lambda product, a, b, c: product(a * 2, b.sin()).exp(),
    "with a way round": lambda product, a, b, c: a.cos() * product(a + b, b) + a + c,
    "twice": lambda product, a, b, c: product(product(a, b), a),
}


@pytest.mark.parametrize("has_substitute", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_backward_is_rescued_and_then_skips_the_gpu(device, shape, has_substitute):
    leaves = [image(device, 3, grad=True) for _ in range(3)]

    def fn(*args):
        return SHAPES[shape](Product.apply, *args)

    def plain(*args):
        return SHAPES[shape](torch.mul, *args)

    def gradients(fn):
        a, b, c = leaves
        (fn(a, a * b, c) * a).sum().backward()
        found = [leaf.grad.clone() for leaf in leaves if leaf.grad is not None]
        for leaf in leaves:
            leaf.grad = None
        return found

    healthy, guarded = gradients(plain), guard(fn, cpu=plain if has_substitute else None)
    attempts.clear()
    assert_same([gradients(guarded), gradients(guarded)], [healthy] * 2)
    assert fallen() == {"fn_backward"} and len(attempts) == 1


def test_a_guard_on_apply_itself(device):
    a, b = image(device, 3, grad=True), image(device, 3, grad=True)
    product = guard(Product.apply, cpu=torch.mul)
    assert_same(torch.autograd.grad(product(a, b).sum(), [a, b]), [b, a])
    assert fallen() == {"Product_backward"}


def test_a_cpu_substitute_is_not_differentiated_at_a_changed_input_or_another_rng_state(device):
    a, b = image(device, 3, grad=True), image(device, 3, grad=True) * 1
    out = guard(Product.apply, cpu=torch.mul)(a, b)
    b.detach().add_(1)
    with pytest.raises(FallbackError, match="input was changed"):
        out.sum().backward()
    noisy = guard(Product.apply, cpu=lambda a, b: a * b * torch.rand(3))
    with pytest.raises(FallbackError, match="draws random numbers"):
        noisy(a, a * 1).sum().backward()


def test_a_scope_never_reruns_a_custom_function_unasked(device):
    a = image(device, 3, grad=True)
    with pytest.raises(FallbackError, match="backward pass"), enabled():
        Product.apply(a, a).sum().backward()
    assert not fallbackguard.report()


def test_what_the_failed_backward_changed_on_ctx_is_not_changed_twice(device):
    class Doubling(Product):
        @staticmethod
        def backward(ctx, gradient):
            ctx.other.mul_(2)
            return Product.backward(ctx, gradient)

    a = image(device, 3, grad=True)
    with pytest.raises(FallbackError, match="changes its input"):
        guard(Doubling.apply)(a, a * 1).sum().backward()


@pytest.mark.parametrize("way", ["closure", "argument"])
def test_a_cpu_substitute_cannot_replace_a_gradient_that_comes_another_way(device, way):
    a, extra = image(device, 3, grad=True), []

    def fn(a, given):
        y = Product.apply(a, a)
        (extra if way == "closure" else given).append(y.sum())
        return y * 2

    out = guard(fn, cpu=lambda a, given: a * a * 2)(a, extra if way == "argument" else None)
    with pytest.raises(FallbackError):
        (out.sum() + extra[0]).backward()


def test_a_cpu_substitute_sees_its_own_call_s_settings_and_the_result_is_the_function_s(device):
    a, settings, made = image(device, 3, grad=True), {"gain": 2}, []

    def fn(a, settings):
        made.append(Product.apply(a, a) * settings["gain"])
        return made[0]

    out = guard(fn, cpu=lambda a, settings: a * a * settings["gain"])(a, settings)
    settings["gain"] = 5
    assert out is made[0]
    assert_same(torch.autograd.grad(out.sum(), a), [a * 4])
