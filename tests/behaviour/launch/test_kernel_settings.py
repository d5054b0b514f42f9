"""What a recompiled kernel takes over from the refused one, on the toy runtime."""

import ctypes

import pytest

from fallbackguard import enabled

from ... import toy
from ...toy import refuse, value_after

pytestmark = [toy.needs_compiler, pytest.mark.usefixtures("toy_driver")]


def variable(name):
    return toy.variable(name, ctypes.c_int)


def test_each_relaunch_has_the_carve_out_that_was_last_set(ext):
    refuse()
    try:
        for percent in (25, 100, -1):
            variable("carve_out").value = percent
            with enabled():
                assert value_after(ext.exits) == 4
            assert variable("last_carve_out").value == percent
    finally:
        variable("carve_out").value = -1


def test_a_driver_that_knows_no_carve_out_still_relaunches(ext):
    refuse()
    variable("lacks_carve_out").value = 1
    try:
        with enabled():
            assert value_after(ext.exits) == 4
    finally:
        variable("lacks_carve_out").value = 0
