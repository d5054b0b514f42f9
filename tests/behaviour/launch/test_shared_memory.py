"""Kernels that ask for more shared memory than the toy GPU has."""

import ctypes
import shutil

import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled, guard

from ... import toy

pytestmark = [toy.needs_compiler, pytest.mark.usefixtures("toy_driver")]
FITS, TOO_MUCH = 60000, 70000
WAYS = ["asks_and_returns", "asks_and_ignores", "asks_or_exits", "pybind11"]


@pytest.fixture(scope="module")
def careful(tmp_path_factory):
    """A library with no way to end the process."""
    return ctypes.CDLL(shutil.copy(toy.library(), tmp_path_factory.mktemp("toy") / "libtoy.so"))


@pytest.fixture
def add_one(ext, careful):
    def add_one(way, size):
        place = ctypes.c_float(1)
        at = ctypes.addressof(place)
        if way == "pybind11":
            ext.asks_or_exits(at, size)
        elif way == "asks_or_exits":
            ctypes.CDLL(ext.__file__).asks_or_exits(ctypes.c_long(at), size)
        elif getattr(careful, way)(ctypes.c_long(at), size) and way == "asks_and_returns":
            raise RuntimeError("The tiles are too large.")
        return place.value

    return add_one


@pytest.mark.parametrize("way", WAYS)
def test_the_user_s_substitute_handles_the_large_calls_only(add_one, way, device):
    guarded = guard(lambda x, size: x * add_one(way, size), gpu=lambda x, size: x * 5)
    x = torch.ones(1).to(device)
    assert [guarded(x, size).item() for size in (TOO_MUCH, FITS, TOO_MUCH)] == [5, 2, 5]
    assert toy.runtime().cudaPeekAtLastError() == 0
    (record,) = fallbackguard.report()
    assert (record.kernel, record.calls) == ("add_kernel", 2)
    assert f"{TOO_MUCH} bytes of shared memory" in record.error


@pytest.mark.parametrize("way", [way for way in WAYS if "exits" not in way])
def test_with_no_route_the_error_names_the_kernel_and_the_size(add_one, way, device):
    x = torch.ones(1).to(device)
    with pytest.raises(FallbackError, match=f"add_kernel.* {TOO_MUCH} bytes"):
        guard(lambda x: x * add_one(way, TOO_MUCH))(x)
    with enabled():
        assert add_one(way, FITS) == 2


def test_a_library_that_only_asks_what_fits_is_left_alone(add_one, careful, device):
    def launches_and_raises(x):
        assert add_one("asks_what_fits", TOO_MUCH) == 2
        raise ValueError("the program's own")

    def asks_or_raises(x, raises):
        if raises:
            raise ValueError("the program's own")
        careful.asks_what_fits(ctypes.c_long(0), TOO_MUCH)

    x, substitute = torch.ones(1).to(device), lambda *_: None
    with pytest.raises(ValueError, match="own"):
        guard(launches_and_raises, cpu=substitute)(x)
    guard(asks_or_raises, cpu=substitute)(x, False)
    with pytest.raises(ValueError, match="own"):
        guard(asks_or_raises, cpu=substitute)(x, True)
    assert not fallbackguard.report() and not fallbackguard.report().failures


def test_an_excluded_library_that_may_exit_can_ask_what_fits(ext):
    place = ctypes.c_float(1)
    with enabled(exclude=["toy.so"]):
        ctypes.CDLL(ext.__file__).asks_what_fits(ctypes.c_long(ctypes.addressof(place)), TOO_MUCH)
    assert place.value == 2
