"""Patching torch's builtin functions."""

from fallbackguard._intercept import builtins, patches

from ...support import output_of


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


def test_this_interpreter_s_builtins_are_patched_in_place():
    assert isinstance(patches.torch_builtins.redirect, builtins.InPlace)


def test_an_idle_guard_gives_the_types_back_and_takes_them_again():
    source = f"""
import torch, fallbackguard
model, x = fallbackguard.guard(torch.nn.ReLU(), force=["relu"]), torch.ones(1)
x = x.to(fallbackguard.testing.device())
for _ in range(2):
    model(x)
    for _ in range({builtins._MOST_IDLE_CALLS}):
        torch.ones(0)
    print(type(torch.cat) is type(len), fallbackguard.report()[0].calls)
"""
    assert output_of("-c", source).split() == ["True", "1", "True", "2"]
