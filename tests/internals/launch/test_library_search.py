"""The search for libraries that have been loaded."""

import ctypes

import pytest
import torch

from fallbackguard import enabled
from fallbackguard._launch import binary, loads
from fallbackguard._launch.libraries import LinkMap

from ... import toy
from ...behaviour.launch.test_loads import Loaded

pytestmark = [toy.needs_compiler, pytest.mark.usefixtures("toy_driver")]


def test_a_list_of_libraries_that_leads_into_freed_memory_does_not_crash():
    class Fake:
        link = LinkMap()

    freed, nameless, memory = LinkMap(path=8, next=16), LinkMap(), loads.Memory()
    nameless.next = ctypes.addressof(freed)
    Fake.link.next = ctypes.addressof(nameless)
    assert loads._library_after(Fake, memory) is None
    memory.close()


def test_an_op_searches_only_when_a_library_has_been_loaded(tmp_path):
    with enabled():
        assert not loads.loads.are_unseen
        Loaded(tmp_path / "libtoy.so")
        assert loads.loads.are_unseen
        torch.ones(1)
        assert not loads.loads.are_unseen


def test_the_kernels_of_a_healthy_library_are_never_read(tmp_path, monkeypatch, log):
    monkeypatch.setattr(binary.Binary, "kernel_section", None)
    # With these, the toy has no launcher among its imports, and two that a static runtime has.
    static = ["-DcudaLaunchKernel=shm_open", "-DcudaGetLastError=dlopen", "-lrt", "-ldl"]
    with enabled():
        healthy, _ = Loaded(tmp_path / "a.so"), Loaded(tmp_path / "b.so", *static)
        torch.ones(1)
        assert healthy.call("prints") == 4
    assert not log
