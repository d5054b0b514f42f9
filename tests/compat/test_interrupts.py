"""Locks beside a signal's exception."""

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


def test_a_hold_whose_exit_is_skipped_releases_its_lock_and_an_unused_one_does_not():
    lock = threading.RLock()
    hold = interrupts._Hold(lock)
    hold.__enter__()
    interrupts._Hold(lock)
    assert not is_free(lock)
    del hold
    assert is_free(lock)
