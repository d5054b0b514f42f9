"""Locks beside a signal's exception."""

import gc
import sys
import threading

import pytest

from fallbackguard._compat import interrupts


def is_free(lock):
    found = []
    other = threading.Thread(target=lambda: found.append(lock.acquire(False) and lock.release()))
    other.start()
    other.join()
    return found == [None]


def test_a_hold_is_a_with_statement_that_hides_no_exception():
    lock = threading.RLock()
    with pytest.raises(KeyError), interrupts._Hold(lock):
        with interrupts._Hold(lock):
            assert not is_free(lock)
        assert not is_free(lock)
        raise KeyError
    assert is_free(lock)


def test_a_hold_is_released_once_though_a_list_of_all_objects_keeps_it():
    lock = threading.RLock()
    with lock:
        with interrupts._Hold(lock):
            everything = gc.get_objects()
        del everything
        assert not is_free(lock)
    with interrupts._Hold(lock):
        everything = gc.get_objects()
    assert is_free(lock) and any(type(each) is interrupts._Hold for each in everything)


def test_a_hold_whose_exit_is_skipped_releases_its_lock_and_an_unused_one_does_not():
    lock = threading.RLock()
    hold = interrupts._Hold(lock)
    hold.__enter__()
    interrupts._Hold(lock)
    assert not is_free(lock)
    del hold
    assert is_free(lock)


def test_an_unfinished_ignoring_runs_no_code_at_its_end_that_could_swallow_an_exception():
    block, calls = interrupts.ignoring(OSError), []
    block.__enter__()
    sys.setprofile(lambda frame, event, _: calls.append(event))
    del block
    sys.setprofile(None)
    assert "call" not in calls
