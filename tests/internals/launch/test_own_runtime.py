"""A library that has a CUDA runtime of its own inside, on the toy driver."""

import _ctypes
import ctypes
import shutil

import pytest

import fallbackguard
from fallbackguard import FallbackError, enabled
from fallbackguard._launch import driver

from ... import toy
from ...support import python, write
from ...toy import value_after

pytestmark = [toy.needs_compiler, pytest.mark.usefixtures("toy_driver")]
NO_PTX = toy.fat_binary((2, 53, b"\x7fELF"))


@pytest.fixture(params=[[], ["-DGETS_PROC_ADDRESS"]], ids=["dlsym", "cuGetProcAddress"])
def load(request, tmp_path):
    return lambda **options: toy.through_ctypes(
        toy.own_runtime(*request.param, **options), tmp_path
    )


@pytest.mark.parametrize("was_used", [False, True])
def test_a_refused_kernel_is_relaunched_as_it_was_asked_for(load, was_used):
    function = load()
    if was_used:
        assert (value_after(function("fits")), value_after(function("ignores"))) == (2, 1)
    with enabled():
        assert [value_after(function(name)) for name in ("ignores", "fits", "ignores")] == [2] * 3
    assert toy.variable("last_launch", ctypes.c_long * 8)[:] == [
        7,
        6,
        5,
        256,
        2,
        2,
        48,
        0x123456789A,
    ]
    (record,) = fallbackguard.report()
    assert (record.op, record.route, record.calls, record.register_cap) == (
        "add_kernel",
        "relaunch",
        2,
        32,
    )
    assert "torch" not in record.cure.lower()
    assert value_after(function("ignores")) == 1  # Outside the scope it is as without us.


def test_a_first_use_between_two_scopes_is_seen(load):
    function = load()
    with enabled():
        pass
    assert value_after(function("ignores")) == 1
    with enabled():
        assert value_after(function("ignores")) == 2


def test_with_no_ptx_the_caller_raises(load):
    function = load(images=NO_PTX)
    with enabled(), pytest.raises(FallbackError, match="no PTX.*nvcc") as caught:
        value_after(function("ignores"))
    assert "torch" not in str(caught.value).lower()


def test_a_first_use_on_the_library_s_own_thread_is_no_silent_garbage(load):
    function = load()
    with pytest.raises(FallbackError, match="add_kernel"), enabled():
        value_after(function("in_a_thread"))


@pytest.mark.parametrize("was_used", [False, True])
def test_a_driver_that_forgets_names_is_watched_from_the_start(monkeypatch, tmp_path, was_used):
    def nameless(handle):
        raise driver.DriverError("the driver has no cuFuncGetName")

    address = driver.address
    monkeypatch.setattr(driver, "function_name", nameless)
    monkeypatch.setattr(driver, "address", lambda n: None if n == "cuFuncGetName" else address(n))
    # A guard of another test's may be alive, and would see a load through CDLL.
    handle = _ctypes.dlopen(str(shutil.copy(toy.own_runtime(), tmp_path / "libown.so")))
    launch = ctypes.CFUNCTYPE(None, ctypes.c_long)(_ctypes.dlsym(handle, "ignores"))
    if was_used:
        value_after(launch)
        with enabled(), pytest.raises(FallbackError, match="forgets its name"):
            value_after(launch)
    else:
        assert enabled()(value_after)(launch) == 2


def test_the_library_s_other_lookups_are_left_alone(tmp_path):
    library = ctypes.CDLL(shutil.copy(toy.own_runtime(), tmp_path / "libown.so"))
    with enabled():
        assert library.finds_its_own_names() & 1


WITH_NO_TORCH = """
import ctypes, sys
if sys.argv[3] == "blocked":
    sys.modules["torch"] = None
from fallbackguard._launch import driver
driver._library = lambda: toy
toy = ctypes.CDLL(sys.argv[2])
toy.cuLaunchKernel.argtypes = [ctypes.c_void_p] + [ctypes.c_uint] * 7 + [ctypes.c_void_p] * 3
place = ctypes.c_float(1)
ctypes.CDLL(sys.argv[1]).ignores(ctypes.byref(place))
print(place.value, bool(sys.modules.get("torch")))
"""


@pytest.mark.parametrize("torch", ["unused", "blocked"])
def test_run_guards_a_program_that_has_no_framework(tmp_path, torch):
    script = write(tmp_path / "plain.py", WITH_NO_TORCH)
    done = python(
        "-m", "fallbackguard", "run", script, toy.own_runtime(), toy.runtime_path(), torch
    )
    assert done.stdout == "2.0 False\n", done.stderr
    assert "add_kernel" in done.stderr and "relaunch" in done.stderr
