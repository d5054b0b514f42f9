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
from fallbackguard._intercept import builtins, patches
from fallbackguard.testing import refuse

from ..support import REFUSED, RESIZE, assert_same, errors_beside, fallen, image, output_of, resize


def test_a_thread_that_never_asked_is_not_disturbed():
    model, a = guard(torch.nn.Identity()), torch.tensor(1.0)

    def work():
        for _ in range(3000):
            model(a)

    def bystander():
        assert torch.tensor([a, a])[1].item() == 1

    assert not errors_beside(work, bystander)


def test_a_fork_while_another_thread_holds_the_locks():
    source = """
import os, signal, threading, torch, fallbackguard
from fallbackguard._compat.locks import patch_lock
from fallbackguard._core.state import state
x = torch.ones(2)
held, done = threading.Event(), threading.Event()
def hold():
    with patch_lock(), state.ledger._lock():
        held.set(), done.wait()
threading.Thread(target=hold).start()
held.wait()
child = os.fork()
if not child:
    signal.alarm(60)
    fallbackguard.guard(abs, cpu=abs, force=True)(x)
    with fallbackguard.enabled():
        os._exit(len(fallbackguard.report()))
done.set()
print(os.waitpid(child, 0)[1] >> 8)
"""
    assert output_of("-c", source) == "1\n"


def test_a_search_that_fails_or_meets_a_mock_is_made_again():
    source = """
import torch, fallbackguard
from unittest import mock
from fallbackguard._intercept import builtins
x, add = torch.ones(1, 1, 2, 2).to(fallbackguard.testing.device()), builtins.Builtins.add
def failing(self, builtin, name, home):
    if name == "cumsum":
        raise MemoryError
    add(self, builtin, name, home)
with mock.patch.object(builtins.Builtins, "add", failing):
    try:
        with fallbackguard.enabled():
            print("opened")
    except MemoryError:
        assert type(torch.abs) is type(len)
with mock.patch("torch.cat"), mock.patch.object(torch._C._nn, "softplus"), fallbackguard.enabled():
    pass
with fallbackguard.enabled(force=["cumsum", "cat", "softplus"]):
    torch.nn.functional.softplus(torch.cat([x.cumsum(0)]))
print(len(fallbackguard.report()))
"""
    assert output_of("-c", source) == "3\n"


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


def test_this_interpreter_takes_the_quick_way():
    assert isinstance(patches.torch_builtins.redirect, builtins.InPlace)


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
