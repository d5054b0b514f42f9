"""Searching all objects, beside other threads."""

import threading

from fallbackguard._compat.objects import instances_of

from ..support import errors_beside


def test_instances_are_found_by_their_real_class():
    class Base:
        pass

    class Child(Base):
        pass

    class Proxy:
        __class__ = property(lambda self: 1 / 0)

    kept = [Base(), Child(), Proxy()]
    assert set(instances_of(Base)) == set(kept[:2])


def test_another_thread_can_build_tuples_meanwhile():
    def search():
        for _ in range(5):
            assert set(threading.enumerate()) <= set(instances_of(threading.Thread))

    assert not errors_beside(search, lambda: tuple(number for number in range(1000)))
