"""The interpreter tricks, and the slower ways that stand behind them."""

import ctypes
import threading

import pytest

from fallbackguard._compat import cpython

from ...support import RESIZE, errors_beside, output_of


@pytest.mark.parametrize("trick", [True, False])
def test_a_c_function_can_be_a_lazy_bool(trick, monkeypatch):
    assert cpython.can_call_from_a_slot()
    monkeypatch.setattr(cpython, "can_call_from_a_slot", lambda: trick)
    values = [7, 0]
    function = ctypes.CFUNCTYPE(ctypes.c_int)(values.pop)
    truth = cpython.lazy_bool_of(function)
    assert [bool(truth), bool(truth)] == [False, True]
    assert isinstance(truth, cpython.LazyBool) != trick


def test_another_layout_is_noticed_before_anything_is_written(monkeypatch):
    monkeypatch.setattr(cpython, "_FLAGS", cpython._FLAGS + 1)
    monkeypatch.setattr(cpython, "Retyping", None)
    assert not cpython.can_retype.__wrapped__()


def test_without_retyping_ops_are_patched_by_name():
    source = """
import torch, fallbackguard
from fallbackguard._compat import cpython
from loguru import logger
from tests.support import RESIZE, assert_same, fallen, image, resize
cpython.can_retype = lambda: False
events, cat = [], torch.cat
logger.add(lambda message: events.append(message.record["extra"]["fallbackguard"]["event"]))
x = image(fallbackguard.testing.device())
run = lambda: torch.cat([resize(x * x).cumsum(0)])
healthy = run()
with fallbackguard.testing.refuse(RESIZE, "cat", "cumsum", "mul"), fallbackguard.enabled():
    assert_same(run(), healthy)
assert torch.cat is cat and events.count("limited") == 1
print(*sorted(fallen()))
"""
    assert output_of("-c", source).split() == ["cat", "cumsum", "mul", RESIZE]


def test_instances_are_found_by_their_real_class():
    class Base:
        pass

    class Child(Base):
        pass

    class Proxy:
        __class__ = property(lambda self: 1 / 0)

    kept = [Base(), Child(), Proxy()]
    assert set(cpython.instances_of(Base)) == set(kept[:2])


def test_another_thread_can_build_tuples_meanwhile():
    def search():
        for _ in range(5):
            assert set(threading.enumerate()) <= set(cpython.instances_of(threading.Thread))

    assert not errors_beside(search, lambda: tuple(number for number in range(1000)))
