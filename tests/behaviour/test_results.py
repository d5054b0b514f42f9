"""Results come back whole."""

import collections
import functools
import gc
import logging
import threading
import weakref

import pytest
import torch

from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from ..support import (
    RESIZE,
    assert_same,
    image,
    needs_second_device,
    needs_torch,
    refused_kernel,
    resize,
)


class Output:
    def __init__(self, tensor):
        self.maps = {"first": [tensor]}


class Slotted:
    __slots__ = ("maps", "unset")
    __init__ = Output.__init__


class Frozen(list):
    def clear(self):
        raise TypeError("it cannot be changed")

    extend = __setitem__ = clear

    def __reduce__(self):
        return Frozen, (list(self),)


class Fields(collections.OrderedDict):
    """Like a Hugging Face output: each item is an attribute too."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)

    def __delitem__(self, key):
        raise TypeError("it cannot lose a field")


def tagged(tensor):
    carrier = tensor * 0
    carrier.extra = tensor
    return carrier


HOLDERS = {
    "object": (Output, lambda out: out.maps["first"][0]),
    "slots": (Slotted, lambda out: out.maps["first"][0]),
    "frozen list": (lambda t: Frozen([t]), lambda out: out[0]),
    "items as attributes": (lambda t: Fields(y=t), lambda out: out.y * out["y"].sign()),
    "set": (lambda t: {t}, set.pop),
    "tensor attribute": (tagged, lambda out: out.extra),
    "distribution": (lambda t: torch.distributions.Normal(t, 1.0), lambda out: out.loc),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_tensors_travel_inside_any_holder(device, name):
    (wrap, unwrap), x, hosts = HOLDERS[name], image(device), []

    def fn(held):
        hosts.append(resize(unwrap(held)))
        return wrap(hosts[0])

    result = unwrap(guard(fn, force=True)(wrap(x)))
    assert hosts[0].device.type == "cpu" and result is not hosts[0]
    assert_same(result, resize(x))


class Finalized(Output):
    def __del__(self):
        pass


def test_objects_that_hold_no_result_do_not_stop_a_rescue(device):
    others = [logging.getLogger(), threading.Lock(), Finalized(1), functools.partial(resize), len]
    x = image(device)
    found = guard(lambda x: [x + 1, {x: 1}, *others], force=True)(x)
    assert found[0].device == x.device and next(iter(found[1])) is x and found[2:] == others


def test_what_the_rerun_stores_in_an_argument_comes_back(device):
    x, results, box = image(device), [], Output(1)

    def fn(x, results, box):
        refused_kernel()
        y = resize(x)
        results.append(y)
        box.last = y
        return results

    assert guard(fn)(x, results, box) is results
    assert box.last is results[0]
    assert_same(results, [resize(x)])


def test_a_new_leaf_is_a_leaf(device):
    x = image(device)
    with refuse("zeros_like"), enabled():
        delta = torch.zeros_like(x, requires_grad=True)
    (delta * 2).sum().backward()
    assert_same(delta.grad, torch.full_like(x, 2))

    def with_its_square(x):
        leaf = torch.ones_like(x, requires_grad=True)
        return leaf, leaf * leaf

    with pytest.raises(FallbackError, match="new leaf"):
        guard(with_its_square, force=True)(x)


@needs_second_device
def test_what_is_computed_from_host_tensors_stays_on_the_host(device):
    fn = guard(lambda x, n: (x.cpu() * 2, n + 1, x[n], n.to(x)), force=True)
    results = fn(image(device), torch.tensor([0]))
    assert [t.device.type for t in results] == ["cpu", "cpu", device.type, device.type]


@needs_torch(torch.Tensor, "is_neg")
def test_lazy_signs_are_applied_once(device):
    expected = torch.tensor([1 + 2j, 3 - 1j])
    x = expected.to(device, copy=True)
    expected.conj().imag.mul_(3)
    with refuse("mul_"), enabled():
        x.conj().imag.mul_(3)
    assert x.tolist() == expected.tolist()


@needs_torch(torch, "linalg")
def test_a_vectorised_jacobian(device):
    x, jacobian = image(device, 1, 1, 2, 2), torch.autograd.functional.jacobian
    healthy = jacobian(resize, x)
    with refuse(RESIZE), enabled():
        assert_same(jacobian(resize, x, vectorize=True), healthy)


def test_views_of_different_new_tensors_stay_apart(device):
    x = image(device, 4)
    results = guard(lambda x: [(x + n).view(2, 2) for n in range(6)], force=True)(x)
    assert_same(results, [(x + n).view(2, 2) for n in range(6)])


@pytest.mark.parametrize("wrap", [guard, enabled()], ids=["guard", "enabled"])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_rescue_s_tensors_do_not_wait_for_the_garbage_collector(device, wrap, needs_grad):
    fn = wrap(resize)
    with refuse(RESIZE):
        gc.disable()
        try:
            for _ in ("first failure", "decided"):
                x = image(device, grad=needs_grad)
                tensors = [weakref.ref(x), weakref.ref(fn(x))]
                del x
                assert [tensor() for tensor in tensors] == [None, None]
        finally:
            gc.enable()
