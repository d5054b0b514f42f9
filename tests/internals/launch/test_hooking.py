"""Which libraries get the launch hook, and what is done with a kernel that is not relaunched."""

import ctypes

import pytest

from fallbackguard import FallbackError, enabled
from fallbackguard._core.launches import launch_hooks
from fallbackguard._launch import hook, recompile
from fallbackguard._launch.extension import Extension, may_be_an_extension
from fallbackguard._launch.libraries import Library

from ... import toy
from ...behaviour.launch.test_extensions import NO_PTX
from ...support import python, write
from ...toy import refuse, value_after

pytestmark = [toy.needs_compiler, pytest.mark.usefixtures("toy_driver")]


def test_code_that_may_exit_never_goes_past_its_check_unless_it_has_threads(
    ext, no_relaunch, monkeypatch
):
    place = ctypes.c_float(1)
    refuse()
    with enabled(), pytest.raises(FallbackError, match="add_kernel"):
        (hooked,) = [each for each in launch_hooks.extensions() if each.path == ext.__file__]
        assert hooked.may_exit() and hooked.starts_threads
        monkeypatch.setattr(hooked, "starts_threads", False)
        ext.goes_on(ctypes.addressof(place))
    assert place.value == 1


@pytest.mark.parametrize("call, ends", [("SgemmBatched", True), ("SgemmStridedBatched", False)])
def test_a_call_is_ended_only_if_cublas_would_follow_pointers_that_were_never_written(
    ext, no_relaunch, monkeypatch, call, ends
):
    caller = Extension(Library(toy.library(f"-DCALLS=cublas{call}"), may_load=True))
    place = ctypes.c_float(1)
    refuse()
    with enabled(), pytest.raises(FallbackError, match="add_kernel"):
        (hooked,) = [each for each in launch_hooks.extensions() if each.path == ext.__file__]
        monkeypatch.setattr(hooked, "has_pointers_followed", caller.has_pointers_followed)
        ext.goes_on(ctypes.addressof(place))
    assert place.value == (1 if ends else -1) and caller.calls_nvidia_libraries


@pytest.mark.parametrize(
    "path, is_hooked",
    [
        ("/home/nvidia/triton/libnvops.so", True),
        ("/opt/libcustom.so", True),
        ("/x/site-packages/nvidia/cu13/lib/libother.so", False),
        ("/x/torchvision.libs/libnvjpeg.36e11081.so.13", False),
        ("/usr/lib/libcudnn_ops_infer.so.8", False),
    ],
)
def test_only_libraries_that_may_be_extensions_are_hooked(path, is_hooked):
    assert may_be_an_extension(path) == is_hooked


@pytest.mark.parametrize(
    "setting, reason",
    [
        ("capturing", "captured"),
        ("ignores_cap", "not fit"),
        ("lacks_compiler", "nvidia-l4t-3d-core"),
    ],
)
def test_a_kernel_is_not_relaunched_in_a_capture_or_without_a_recompiled_kernel_that_fits(
    ext, setting, reason
):
    recompile._module.cache_clear()
    refuse()
    toy.variable(setting, ctypes.c_int).value = 1
    try:
        with enabled(), pytest.raises(FallbackError, match=reason):
            value_after(ext.exits)
    finally:
        toy.variable(setting, ctypes.c_int).value = 0


@pytest.mark.parametrize("flags", [[], ["-Wl,-z,now,-z,relro"], ["-fno-plt"]], ids=str)
def test_a_library_loaded_in_a_scope_is_hooked_and_its_table_is_put_back(flags, tmp_path):
    path = toy.library(*flags)
    script = f"""
        import ctypes, fallbackguard
        from fallbackguard._launch.libraries import Library, permissions
        from tests import toy

        def table(path):
            at = dict(Library(path).imports())["cudaLaunchKernel"]
            return ctypes.c_void_p.from_address(at).value, permissions(at, 8)

        early = ctypes.CDLL({path!r})
        before = table({path!r})
        guarded = fallbackguard.guard(len)
        assert table({path!r}) != before
        del guarded
        try:
            with fallbackguard.enabled():
                late = toy.through_ctypes({path!r}, {str(tmp_path)!r})("prints")
                assert toy.value_after(late) == 4  # Binding a lazy slot must not undo the hook.
                toy.runtime().toy_needs(b"add_kernel", 40)
                toy.value_after(late)
        except fallbackguard.FallbackError as error:
            print("libtoy.so" in str(error))
        import gc; gc.collect()
        assert table({path!r}) == before
    """
    done = python(write(tmp_path / "script.py", script))
    assert (done.returncode, done.stdout) == (0, "error in add_kernel\nTrue\n"), done.stderr


def test_a_loop_that_nothing_can_stop_ends_the_process_with_a_message(tmp_path):
    script = f"""
        import fallbackguard, torch
        from fallbackguard._launch import listener
        from tests import toy
        listener.MOST_SECONDS, listener.MOST_BLOCKED = 0, 10
        waits = toy.through_ctypes({toy.library(images=NO_PTX)!r}, {str(tmp_path)!r})("waits")
        toy.runtime().toy_needs(b"add_kernel", 40)
        toy.value_after(waits)
    """
    done = python("-m", "fallbackguard", "run", write(tmp_path / "script.py", script))
    assert done.returncode == 70 and "waiting for a kernel" in done.stderr


def test_where_no_hook_can_be_made_we_say_so_once(monkeypatch, tmp_path, log):
    monkeypatch.setattr(hook, "_CODE", {})
    function = toy.through_ctypes(toy.library(), tmp_path)("prints")
    for _ in range(2):
        with enabled():
            assert value_after(function) == 4
    assert [each["extra"]["fallbackguard"]["event"] for each in log] == ["limited"]
