"""Libraries that come and go, however they are loaded."""

import _ctypes
import ctypes
import os
import shutil

import pytest
import torch

import fallbackguard
from fallbackguard import enabled, guard

from ... import toy
from ...toy import refuse, value_after

pytestmark = [toy.needs_compiler, pytest.mark.usefixtures("toy_driver")]


def is_mapped(path):
    with open("/proc/self/maps") as maps:
        return str(path) in maps.read()


class Loaded:
    """A copy of the toy, through a plain `dlopen`."""

    def __init__(self, path, *flags):
        if path.exists():
            path.unlink()
        shutil.copy(toy.library(*flags), str(path))
        self._handle = _ctypes.dlopen(str(path), os.RTLD_NOW)

    def call(self, name):
        address = _ctypes.dlsym(self._handle, name)
        return value_after(ctypes.CFUNCTYPE(None, ctypes.c_long)(address))

    def close(self):
        _ctypes.dlclose(self._handle)


@pytest.mark.parametrize("next_op", ["torch's", "a guard", "an extension's"])
def test_a_plain_dlopen_is_hooked_from_the_next_op(tmp_path, ext, next_op):
    ops = {
        "torch's": torch.neg,
        "a guard": guard(id),
        "an extension's": lambda x: ext.fill(0, 0, 0, 0),
    }
    x = torch.ones(1)
    with enabled():
        library = Loaded(tmp_path / "libtoy.so")
        ops[next_op](x)
        refuse()
        assert library.call("prints") == 4
    assert [record.route for record in fallbackguard.report()] == ["relaunch"]


@pytest.mark.parametrize("stays_open", [False, True])
def test_a_closed_extension_is_unloaded_and_its_rebuilt_copy_is_hooked(tmp_path, stays_open):
    path, x = tmp_path / "libtoy.so", torch.ones(1)
    if stays_open:
        fallbackguard.enable()
    for flags in ([], [], ["-fno-plt"], ["-Wl,-z,now,-z,relro"]):
        library = Loaded(path, *flags)
        with enabled():
            x.neg()
            refuse()
            assert library.call("prints") == 4
        library.close()
        assert not is_mapped(path)


def test_an_extension_may_be_closed_inside_the_scope(tmp_path):
    path = tmp_path / "libtoy.so"
    with enabled():
        library = Loaded(path)
        torch.ones(1)
        library.close()
        assert not is_mapped(path)
    with enabled():
        assert torch.ones(1).item() == 1
