"""A rerun sees what the first attempt saw, or there is a FallbackError."""

import collections
import functools
import io
import itertools
import queue
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

from fallbackguard import FallbackError, guard
from fallbackguard._rescue.snapshot import MAX_ARRAY_BYTES, MAX_ENTRIES
from fallbackguard.testing import refuse

from ..support import RESIZE, assert_same, fallen, image, resize


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 1


def counting(box):
    box.count = 1
    return box


def bump(box):
    box.count += 1
    return box.count


def read_and_clear(values):
    value = float(values[-2])
    values[-2] = 0
    return value


def filled_queue():
    made = queue.Queue()
    made.put(2), made.put(3)
    return made


# How to make the argument, and how the callable uses it before its kernel is refused.
UNDONE = {
    "dict pop": (lambda: {"gain": 5, "bias": 1}, lambda d: d.pop("gain", 1)),
    "new key": (dict, lambda d: 2 if "seen" in d else d.setdefault("seen", 3)),
    "list": (lambda: [2, 3], list.pop),
    "deque": (collections.deque, lambda d: d.append(1) or len(d)),
    "set": (lambda: {2, 3}, lambda s: s.add(len(s) + 5) or len(s)),
    "nested": (lambda: {"a": [[2, 3]]}, lambda d: d["a"][0].pop()),
    "order": (
        lambda: collections.OrderedDict(a=2, b=3),
        lambda d: d.move_to_end(next(iter(d))) or next(iter(d.values())),
    ),
    "module's attribute": (lambda: counting(nn.Identity()), bump),
    "attribute": (lambda: types.SimpleNamespace(count=1), bump),
    "slot": (Slotted, bump),
    "torch generator": (
        lambda: torch.Generator().manual_seed(1),
        lambda g: torch.rand(1, generator=g).item(),
    ),
}
REFUSED = {
    "iterator": (lambda: iter([2, 3]), next),
    "generator": (lambda: (n for n in (2, 3)), next),
    "count": (lambda: itertools.count(2), next),
    "iterator in an object": (
        lambda: types.SimpleNamespace(source=itertools.count(2)),
        lambda box: next(box.source),
    ),
    "queue": (filled_queue, lambda q: q.get()),
    "file": (lambda: io.StringIO("23"), lambda file: int(file.read(1))),
    "random": (lambda: random.Random(1), lambda dice: dice.random()),
    "numpy random": (lambda: np.random.RandomState(1), lambda dice: dice.rand()),
    "array": (lambda: np.ones(3), read_and_clear),
    "strided array": (lambda: np.ones(9)[::3], read_and_clear),
    "large array": (lambda: np.ones(MAX_ARRAY_BYTES), read_and_clear),
    "bytearray": (lambda: bytearray(b"abc"), read_and_clear),
    "long list": (lambda: list(range(2 * MAX_ENTRIES)), list.pop),
    "long list's item": (
        lambda: [[1] for _ in range(2 * MAX_ENTRIES)],
        lambda v: v[-1].append(1) or 2,
    ),
    "module's buffer": (lambda: nn.BatchNorm1d(1), lambda m: m.running_var.mul_(2).item()),
    "tensor in a dict": (lambda: {"t": torch.ones(1)}, lambda d: d["t"].mul_(2).item()),
    "tensor's data": (lambda: torch.ones(1), lambda t: t.item() + t.data.zero_().item()),
}


def outcome(make, use, x, wrap):
    argument = make()
    return wrap(lambda x, argument: use(argument) * resize(x))(x, argument), argument


@pytest.mark.parametrize("name", UNDONE)
def test_what_the_attempt_changed_is_undone(device, name, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    (make, use), x = UNDONE[name], image(device)
    healthy, left = outcome(make, use, x, lambda fn: fn)
    with refuse(RESIZE):
        rescued, argument = outcome(make, use, x, guard)
    assert_same(rescued, healthy)
    assert use(argument) == use(left) and fallen()


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_undone_is_an_error_that_force_cures(device, name):
    (make, use), x = REFUSED[name], image(device)
    healthy, _ = outcome(make, use, x, lambda fn: fn)
    with refuse(RESIZE):
        with pytest.raises(FallbackError):
            outcome(make, use, x, guard)
        assert_same(outcome(make, use, x, guard(force=True))[0], healthy)


@pytest.mark.parametrize("name", [*UNDONE, *REFUSED])
def test_an_argument_that_the_callable_leaves_alone_is_no_obstacle(device, name):
    x = image(device)
    healthy = resize(x)
    with refuse(RESIZE):
        assert_same(outcome({**UNDONE, **REFUSED}[name][0], lambda _: 1, x, guard)[0], healthy)


@pytest.mark.parametrize("bind", [functools.partial, types.MethodType])
def test_what_is_bound_to_the_callable_is_an_argument_too(device, bind):
    fn = guard(bind(lambda numbers, x: next(numbers) * resize(x), iter([2, 3])))
    with refuse(RESIZE), pytest.raises(FallbackError, match="changes its input"):
        fn(image(device))


def test_a_change_that_may_be_another_thread_s_is_never_undone(device, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    with refuse(RESIZE), pytest.raises(FallbackError, match="changes its input"):
        outcome(*UNDONE["list"], image(device), guard)


def parameter(device):
    p = nn.Parameter(torch.ones(1, 1, 2, 2).to(device))
    p.gain = 3
    (p * 2).sum().backward()
    return p


def test_a_rerun_has_the_parameter_s_class_grad_and_attributes(device):
    def step(p):
        size = resize(p.grad).mean() * p.gain
        p.grad, p.steps = p.grad * size, isinstance(p, nn.Parameter) and p.requires_grad
        p.add_(-p.grad)

    healthy, p = parameter(device), parameter(device)
    with torch.no_grad():
        step(healthy)
        with refuse(RESIZE):
            guard(step)(p)
    assert_same([p, p.grad], [healthy, healthy.grad])
    assert p.steps is True and p.is_leaf


@pytest.mark.parametrize(
    "change",
    [lambda p: p.grad.zero_(), lambda p: setattr(p, "grad", None), lambda p: p.sum().backward()],
)
def test_a_changed_grad_is_not_changed_twice(device, change):
    with refuse(RESIZE), pytest.raises(FallbackError, match="changes its input"):
        guard(lambda p: (change(p), resize(p)))(parameter(device))


def test_a_backward_pass_in_the_attempt_is_not_repeated(device):
    y = parameter(device) * 2
    with refuse(RESIZE), pytest.raises(FallbackError, match="changes its input"):
        guard(lambda y: (y.sum().backward(retain_graph=True), resize(y)))(y)


def test_an_inner_gradient_is_right_or_an_error(device):
    def slope(x, u):
        return torch.autograd.grad(resize(x.requires_grad_() * u).sum(), x, create_graph=True)[0]

    x, w = image(device), image(device, grad=True)
    healthy = slope(x.clone(), w * 2)
    rescued = guard(slope, force=True)(x, w * 2)
    assert_same(rescued, healthy)
    assert_same(*(torch.autograd.grad(y.sum(), w) for y in (rescued, healthy)))
    assert x.requires_grad
    with pytest.raises(FallbackError, match="computed from another"):
        guard(slope, force=True)(x, x * x)


def test_a_hook_would_see_only_part_of_the_gradient(device):
    with pytest.raises(FallbackError, match="hook"):
        guard(lambda x: x.register_hook(print), force=True)(image(device, grad=True))
