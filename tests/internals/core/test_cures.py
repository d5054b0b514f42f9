"""The cures that errors and reports give, for failures that must be made by hand."""

import pytest
import torch.nn.functional as F

import fallbackguard
from fallbackguard import FallbackError, enabled
from fallbackguard._core import cures, fallbacks, permanent_cures
from fallbackguard._core.ops import PYBIND11, Op
from fallbackguard._cpu import round_trip
from fallbackguard._launch.failures import LAUNCH, Failure, Kernel
from fallbackguard.testing import refuse

from ...behaviour.test_cures import forced_by, gradient
from ...support import REFUSED, assert_same, has_modes, image


@pytest.mark.parametrize(
    "op, fn",
    [
        ("_softmax_backward_data", lambda x: x.softmax(1)),
        ("native_layer_norm_backward", lambda x: F.layer_norm(x, (5,)).exp()),
        ("convolution_backward", lambda x: F.conv2d(x, x)),
        ("reflection_pad2d_backward", lambda x: F.pad(x, (1, 1, 1, 1), "reflect")),
        ("native_batch_norm_backward", lambda x: F.instance_norm(x).exp()),
    ],
)
def test_the_cure_for_a_backward_op_with_no_cpu_kernel_works(device, monkeypatch, op, fn):
    if not has_modes() or device.type != "lazy":
        pytest.skip("tests/gpu has the real ones, and tests/mock_cuda has old torch's")
    x, compute = image(device, grad=True), round_trip.compute
    healthy = gradient(fn, x)
    monkeypatch.setattr(
        round_trip, "compute", lambda o, *rest: 1 / 0 if o.name == op else compute(o, *rest)
    )
    with refuse(op):
        with pytest.raises(FallbackError, match=op) as caught, enabled():
            gradient(fn, x)
        fallbackguard.reset()
        with enabled(force=forced_by(caught.value)):
            assert_same(gradient(fn, x), healthy, 1e-3)


def test_no_cure_names_an_op_that_does_not_exist():
    assert "force=[" not in cures.for_backward_op("mystery_backward", set())


def test_running_out_of_memory_on_the_way_back_asks_for_no_cpu_substitute(device, monkeypatch):
    def bring_back(*_):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(round_trip, "bring_back", bring_back)
    with pytest.raises(FallbackError, match="no memory for its result") as caught:
        with enabled(force=["neg"]):
            -image(device)
    assert "cpu=" not in str(caught.value)


def test_the_cure_is_for_the_package_that_holds_the_kernel():
    failure = Failure(LAUNCH, REFUSED, Kernel("sample_kernel", "ops.so", 1024, 40, "pointops"))
    cure = permanent_cures.cure(None, failure, "lazy:0")
    assert cure.startswith("give sample_kernel ") and "rebuild pointops with" in cure


def test_an_extension_s_function_named_forward_does_not_read_as_the_pass():
    op = Op(PYBIND11, "my_ext::forward", "forward", len, len)
    error = fallbacks.error_for(op, Failure(LAUNCH, REFUSED), [])
    assert "refused in a call of my_ext.forward()" in str(error)
