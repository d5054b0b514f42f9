"""Ctrl-C, threads, forks and mocks leave the process sound, and stored functions are seen."""

import functools
import os
import signal
import time

import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import enabled, guard
from fallbackguard.testing import refuse

from ..support import REFUSED, RESIZE, assert_same, errors_beside, fallen, image, resize


def test_a_thread_that_never_asked_is_not_disturbed():
    model, a = guard(torch.nn.Identity()), torch.tensor(1.0)

    def work():
        for _ in range(3000):
            model(a)

    def bystander():
        assert torch.tensor([a, a])[1].item() == 1

    assert not errors_beside(work, bystander)


class Stores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.function, self.method = F.softplus, torch.Tensor.cumsum
        self.hidden = functools.partial(lambda x, table: table[0](x), table=(torch.tanh,))

    def forward(self, x):
        return self.hidden(self.method(self.function(x), 0))


@pytest.mark.parametrize("wrap", [guard, enabled()], ids=["guard", "enabled"])
def test_functions_that_were_stored_before_are_rescued(device, wrap):
    model, x = Stores(), image(device)
    healthy = model(x)
    with refuse("softplus", "cumsum", "tanh"):
        assert_same(wrap(model)(x), healthy)
    assert fallen() == {"softplus", "cumsum", "tanh"} and model.function is F.softplus


def test_a_module_s_class_can_be_decorated_with_a_scope(device):
    @enabled(force=["cumsum"])
    class Net(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(0)

    assert isinstance(Net(), Net) and Net()(image(device)).shape == (2, 3, 4, 5)
    assert fallen() == {"cumsum"}


def test_a_scope_entered_by_hand_stays_open(device):
    scope = enabled(force=["neg"])
    scope.__enter__()
    image(device).neg()
    scope.__exit__(None, None, None)
    image(device).neg()
    assert fallbackguard.report()[0].calls == 1


class Alarm(Exception):
    pass


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, Alarm])
@pytest.mark.parametrize("where", ["first try", "rescue", "decided"])
def test_a_signal_s_exception_stops_the_program_and_closes_the_scope(device, kind, where):
    def handler(number, frame):
        raise kind

    def wait_for_signal(x):
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(5)

    fn = guard(wait_for_signal if where == "first try" else resize, cpu=wait_for_signal)
    x, before = image(device), signal.signal(signal.SIGUSR1, handler)
    try:
        with refuse(RESIZE):
            if where == "decided":
                guard(resize, cpu=resize)(x)
            with pytest.raises(kind):
                fn(x)
            with pytest.raises(RuntimeError, match=REFUSED):
                resize(x)
            assert guard(resize)(x).shape[2:] == (7, 9) and torch.is_grad_enabled()
    finally:
        signal.signal(signal.SIGUSR1, before)
