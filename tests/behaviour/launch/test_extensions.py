"""The launch hook and the relaunch, on the toy runtime."""

import concurrent.futures
import ctypes
import json
import signal
import sys
import threading

import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled, guard

from ... import toy
from ...support import REFUSED, assert_same, python
from ...toy import refuse, value_after

pytestmark = [toy.needs_compiler, pytest.mark.usefixtures("toy_driver")]
NO_PTX = toy.fat_binary((2, 53, b"\x7fELF"), (1, 70, toy.PTX))  # That PTX is for a later GPU.


@pytest.fixture
def debugger(monkeypatch):
    monkeypatch.setattr(sys, "gettrace", lambda: print)


def functions(ext):
    names = ("ignores", "prints", "exits", "waits", "without_gil", "catches")
    return [
        *(getattr(ext, name) for name in names),
        ext.inner.nested,
        ext.Layer().method,
        ext.Layer(),
    ]


def test_unguarded_the_toy_gives_garbage(ext, capfd):
    guarded = guard(len)  # The patches are in place, and must do nothing.
    assert value_after(ext.prints) == 4
    refuse()
    assert value_after(ext.prints) == 2 and "error in add_kernel" in capfd.readouterr().out
    assert guarded([]) == 0


def test_healthy_calls_and_other_errors_are_left_alone(ext):
    with enabled():
        assert [value_after(each) for each in functions(ext)] == [4] * 9
        assert ext.has_no_threads(0) == 9
    assert not fallbackguard.report() and not fallbackguard.report().failures


@pytest.mark.parametrize("kernel", ["add_kernel", "double_kernel"])
def test_a_refused_kernel_is_relaunched_as_it_was_asked_for(ext, plain, kernel, capfd, log):
    refuse(kernel)
    with enabled():
        assert [value_after(each) for each in functions(ext)] == [4] * 9
        assert [value_after(plain(name)) for name in ("exits", "waits", "retries")] == [4] * 3
    assert not capfd.readouterr().out and not toy.runtime().cudaGetLastError()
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
    records = {record.op: record for record in fallbackguard.report()}
    assert {"prints", "nested", "method", kernel} < set(records) and len(log) == len(records)
    found = {(r.route, r.kernel, r.library, r.registers, r.register_cap) for r in records.values()}
    assert found == {("relaunch", kernel, ext.__file__, 40, 32)}
    assert records[kernel].calls == 3 and toy.__file__ in records["prints"].where
    assert records[kernel].inputs().endswith("again for cuda:0, with 32 registers in place of 40")
    assert records[kernel].cure.startswith(f"give {kernel} __launch_bounds__")


def test_with_no_relaunch_the_call_raises_and_launches_no_more(ext, no_relaunch, capfd):
    refuse()
    ran = toy.variable("ran").value
    with enabled():
        for function in functions(ext):
            with pytest.raises(FallbackError, match="(?s)PTX.*add_kernel with 1024 .*toy.so"):
                value_after(function)
        assert toy.variable("ran").value == ran and not capfd.readouterr().out
        toy.runtime().toy_needs(b"", 16)
        assert value_after(ext.exits) == 4


@pytest.mark.parametrize("name", ["ignores", "prints", "waits_and_checks"])
def test_through_ctypes_the_caller_raises_as_soon_as_it_goes_on(plain, no_relaunch, name):
    refuse()
    function, place, reached = plain(name), ctypes.c_float(1), []
    with enabled():
        with pytest.raises(FallbackError, match="add_kernel"):
            function(ctypes.addressof(place))
            reached.append(True)
        # A library that has read its error goes on to double, as it does without us.
        assert (
            place.value == (1 if name == "ignores" else 2)
            and not reached
            and sys.gettrace() is None
        )


def test_under_a_debugger_the_next_op_raises(plain, no_relaunch, device, debugger):
    refuse()
    x = torch.ones(1).to(device)
    with enabled():
        assert value_after(plain("ignores")) == 1
        with pytest.raises(FallbackError, match="add_kernel"):
            x.cpu()
        assert x.sum().item() == 1


def test_an_extension_s_own_thread_never_waits_for_the_gil(ext):
    refuse()
    with enabled():
        ext.no_threads_in_a_thread(0)
        for function in (ext.in_a_thread, ext.in_a_thread):
            with pytest.raises(FallbackError, match="add_kernel"):
                value_after(function)


def test_an_extension_s_own_thread_never_waits_for_the_gil_in_a_backward_pass(ext, device):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * value_after(ext.in_a_thread))

    x = torch.ones(1).to(device).requires_grad_()
    refuse()
    with enabled(), pytest.raises(FallbackError, match="add_kernel"):
        Scale.apply(x).backward()


@pytest.mark.parametrize("name", ["in_openmp", "in_noexcept", "in_a_destructor", "beside_a_thread"])
def test_no_exception_is_thrown_where_it_would_abort(ext, no_relaunch, name, device):
    function = getattr(ext, name)
    with pytest.raises(FallbackError, match="no CPU path"):
        guard(lambda x: x * value_after(function), force=True)(torch.ones(1).to(device))
    refuse()
    with enabled(), pytest.raises(FallbackError, match="add_kernel"):
        value_after(function)


def test_a_failure_of_another_kind_is_listed_with_the_option_that_rescues_it(plain, log):
    with enabled():
        assert [value_after(plain("starves")) for _ in range(2)] == [1, 1]
    assert toy.runtime().cudaGetLastError() == 9  # The extension saw what it would without us.
    (failure,) = fallbackguard.report().failures
    assert (failure.op, failure.calls, len(log)) == ("scale_kernel", 2, 1)
    assert "invalid configuration" in failure.error and "also=['launch_config']" in failure.error
    with enabled(also=["launch_config"]), pytest.raises(FallbackError, match="scale_kernel"):
        value_after(plain("starves"))


@pytest.mark.parametrize(
    "flags", [["-DASSERTS=!cudaGetLastError()", "-DRAISES"], ["-DASSERTS=!returns(place)"]], ids=str
)
def test_code_that_asserts_on_the_error_is_not_told_of_it_if_it_has_a_substitute(tmp_path, flags):
    built = toy.library(*flags, images=NO_PTX)
    function = toy.through_ctypes(built, tmp_path)("asserts")
    refuse()
    assert guard(lambda: value_after(function), cpu=lambda: 4)() == 4


SAVING = """
import ctypes, sys, torch, fallbackguard
from tests import toy
library, path, way = sys.argv[1:]
loaded = ctypes.CDLL(library)
save = lambda x: loaded.saves(path.encode())
x = torch.ones(1).to(fallbackguard.testing.device())
toy.refuse()
ways = {
    "scope": fallbackguard.enabled(),
    "guard": fallbackguard.guard,
    "substitute": fallbackguard.guard(cpu=lambda x: None),
}
ways[way](save)(x)
"""


@pytest.mark.parametrize("way", ["scope", "guard", "substitute"])
@pytest.mark.parametrize("on_error", ["exit(3)", "return"])
def test_a_library_that_gives_up_does_not_go_on_to_save_garbage(tmp_path, on_error, way):
    path = tmp_path / "result"
    path.write_text("42")
    done = python("-c", SAVING, toy.library(f"-DSAVES={on_error}", images=NO_PTX), path, way)
    assert path.read_text() == "42"
    assert (done.returncode == 3) == (on_error == "exit(3)")


def test_a_library_that_tries_a_smaller_block_is_left_to_it(tmp_path):
    function = toy.through_ctypes(toy.library(images=NO_PTX), tmp_path)
    refuse()
    with enabled():
        assert value_after(function("retries")) == 4 and not fallbackguard.report().failures
        with pytest.raises(FallbackError, match="no PTX"):
            value_after(function("goes_on_with_other_work"))


def test_a_library_that_has_read_its_error_can_launch_another_kernel(plain, no_relaunch):
    refuse()
    place = ctypes.c_float(1)
    with pytest.raises(FallbackError, match="add_kernel"), enabled():
        plain("has_a_second_kernel")(ctypes.addressof(place))
    assert place.value == 3


@pytest.mark.parametrize("flags", [[], ["-DASSERTS=place", "-DRAISES"]], ids=str)
def test_code_that_cannot_exit_is_told_of_the_error(tmp_path, debugger, flags):
    function = toy.through_ctypes(toy.library(*flags, images=NO_PTX), tmp_path)("returns")
    refuse()
    place = ctypes.c_float()
    with pytest.raises(FallbackError, match="no PTX"), enabled():
        assert function(ctypes.addressof(place)) == 701


def test_a_pending_launch_error_blocks_only_its_own_thread(ext, plain, no_relaunch, debugger):
    refuse()
    found = []
    with pytest.raises(FallbackError), enabled():
        value_after(plain("ignores"))
        other = threading.Thread(target=lambda: found.append(value_after(ext.shares)))
        other.start()
        other.join()
    assert found == [3]


def test_a_finished_thread_s_pending_launch_error_is_raised(plain, no_relaunch, debugger):
    refuse()
    with pytest.raises(FallbackError, match="add_kernel"), enabled():
        other = threading.Thread(target=value_after, args=[plain("prints")])
        other.start()
        other.join()


@pytest.mark.parametrize("way", ["pybind11", "ctypes"])
def test_a_guard_relaunches_unless_it_has_the_user_s_substitute(ext, plain, way, device):
    function = ext.exits if way == "pybind11" else plain("exits")
    x = torch.ones(1).to(device)

    def fn(x):
        return x * value_after(function)

    refuse()
    assert guard(fn)(x).item() == 4
    with enabled(prefer="gpu"):
        assert guard(fn, name="a", cpu=lambda x: x * 5)(x).item() == 5
    assert guard(fn, name="b", gpu=lambda x: x * 6)(x).item() == 6
    routes = {(r.route, r.kernel) for r in fallbackguard.report()}
    assert {route for route, _ in routes} == {"relaunch", "cpu", "gpu"}


def test_a_custom_backward_is_relaunched_after_its_guard_has_returned(ext, device):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * value_after(ext.prints))

    x = torch.ones(1).to(device).requires_grad_()
    out = guard(Scale.apply)(x)
    refuse()
    out.backward()
    assert x.grad.item() == 4 and [r.route for r in fallbackguard.report()] == ["relaunch"]


def test_a_kernel_that_shares_a_variable_is_not_relaunched(ext):
    refuse("scale_kernel")
    with enabled(), pytest.raises(FallbackError, match="may share the variable factor"):
        value_after(ext.shares)


def test_a_recompiled_kernel_asks_for_the_shared_memory_that_its_static_part_leaves_short(ext):
    refuse()
    toy.variable("static_bytes", ctypes.c_int).value = 48 * 1024 - 1
    try:
        with enabled():
            assert value_after(ext.exits) == 4
    finally:
        toy.variable("static_bytes", ctypes.c_int).value = 0


@pytest.mark.parametrize("name", ["exits", "add_kernel"])
def test_strict_exclude_and_force(ext, name):
    refuse()
    with enabled(exclude=[name]), pytest.raises(RuntimeError, match=f"{REFUSED}.*excluded") as info:
        value_after(ext.exits)
    assert not isinstance(info.value, FallbackError)
    with enabled(strict=True), pytest.raises(FallbackError, match=r"force=\['add_kernel'\]"):
        value_after(ext.exits)
    with enabled(strict=True, force=[name]):
        assert value_after(ext.exits) == 4
    assert not fallbackguard.report().unmatched


def test_an_excluded_library_handles_its_own_errors(plain, no_relaunch):
    refuse()
    with enabled(exclude=["toy.so"]):
        assert value_after(plain("retries")) == 4


def test_the_decisions_file_allows_a_relaunch_under_strict(ext, tmp_path):
    refuse()
    path = tmp_path / "board.json"
    for strict in (False, True):
        fallbackguard.reset()
        with enabled(decisions=path, strict=strict):
            assert value_after(ext.exits) == 4
    assert [each["op"] for each in json.loads(path.read_text())["decisions"]] == ["toy::add_kernel"]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, SystemExit])
@pytest.mark.parametrize("way", ["pybind11", "ctypes", "unguarded", "guard"])
def test_a_signal_s_exception_at_a_refusal_arrives_as_itself(ext, plain, device, kind, way):
    def handler(number, frame):
        raise error

    function = plain("prints") if way == "ctypes" else ext.prints
    call, x = guard(lambda x: value_after(function)), torch.ones(1).to(device)
    error, when = kind(), toy.variable("on_refusal", ctypes.c_void_p)
    refuse()
    before = signal.signal(signal.SIGINT, handler)
    when.value = ctypes.cast(ctypes.pythonapi.PyErr_SetInterrupt, ctypes.c_void_p).value
    try:
        with pytest.raises(kind) as caught:
            if way == "guard":
                call(x)
            elif way == "unguarded":
                value_after(function)
            else:
                enabled()(value_after)(function)
    finally:
        when.value = None
        signal.signal(signal.SIGINT, before)
    assert caught.value is error and sys.gettrace() is None
    with enabled():
        assert value_after(ext.exits) == 4


@pytest.mark.parametrize("harm", ["stripped", "deleted", "truncated", "replaced", "garbled"])
def test_an_odd_library_gives_a_clear_error(harm, tmp_path):
    garbled = toy.fat_binary((1, 35, b"\xff" * 40, 0x2000, 999))
    built = toy.library(
        *["-s"] * (harm == "stripped"), images=garbled if harm == "garbled" else None
    )
    function, path = toy.through_ctypes(built, tmp_path)("prints"), tmp_path / "libtoy.so"
    if harm in ("deleted", "truncated", "replaced"):
        data = path.read_bytes()
        path.unlink()
        if harm != "deleted":
            path.write_bytes(data[:900] if harm == "truncated" else data.replace(b"ret;", b"bad;"))
    refuse()
    with pytest.raises(FallbackError, match="libtoy.so. It was not relaunched"), enabled():
        value_after(function)


@pytest.mark.parametrize("route", ["cpu", "gpu", "forced"])
def test_a_known_extension_gets_its_substitutes(route, no_relaunch, points, device):
    x, index = torch.rand(1, 2, 5), torch.tensor([[4, 0]], dtype=torch.int32)
    options = {"force": ["gather_points"]} if route == "forced" else {"prefer": route}
    with enabled(**options):
        points()
        refuse()
        for _ in range(2):
            found = points().gather_points(x.to(device).requires_grad_(), index.to(device))
            assert_same(found, x[:, :, [4, 0]].to(device))
            assert not found.requires_grad
    (record,) = fallbackguard.report()
    assert (record.op, record.calls, record.route) == (
        "gather_points",
        2,
        route.replace("forced", "cpu"),
    )
    assert (record.reason == "forced") == (route == "forced")


def test_an_idle_worker_s_pending_launch_error_is_raised_when_the_scope_ends(
    plain, no_relaunch, debugger
):
    refuse()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with pytest.raises(FallbackError, match="add_kernel"), enabled():
            pool.submit(value_after, plain("prints")).result()
