"""Training under a Nano's own rule, and backward ops that have no CPU kernel."""

import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import FallbackError, enabled

from ..behaviour.test_cures import forced_by, gradient
from ..support import REFUSED, assert_same, has_modes, image, needs
from . import trained_models
from .rig import as_on_a_nano, needs_rig, refusing

pytestmark = [needs_rig, pytest.mark.usefixtures("device")]


@needs("torchvision")
@pytest.mark.parametrize("name", trained_models.NAMES)
def test_a_step_matches_the_healthy_one(name):
    training = trained_models.Training(name, batch=4)

    def run():
        torch.manual_seed(1)
        loss = training.loss()
        found = torch.autograd.grad(loss, list(training.model.parameters()))
        return loss, torch.cat([each.reshape(-1) for each in found])

    loss, healthy = run()
    with as_on_a_nano(), pytest.raises(RuntimeError, match=REFUSED):
        run()
    for prefer in ("gpu", "cpu"):
        fallbackguard.reset()
        with as_on_a_nano(), enabled(prefer=prefer):
            for _ in range(2):
                found = run()
                gap = ((found[1] - healthy).norm() / healthy.norm()).item()
                assert_same(found[0], loss, 1e-4)
                assert gap < 2e-2
        print(f"FIGURE {name} {prefer}: {gap:.1e}")
        routes = {record.route for record in fallbackguard.report()}
        assert routes and routes <= ({"relaunch", "gpu"} if prefer == "gpu" else {"cpu"})


def needs_modes():
    if not has_modes():
        pytest.skip("old torch recomputes the forward op")


@pytest.mark.parametrize(
    "op, fn",
    [
        (
            "cudnn_batch_norm_backward",
            lambda x: F.batch_norm(x, None, None, *x[0, :, 0, :2].t().contiguous(), True).exp(),
        ),
        ("_fused_rms_norm_backward", lambda x: F.rms_norm(x, (5,)).exp()),
        ("cudnn_grid_sampler_backward", lambda x: F.grid_sample(x, x[..., :2], align_corners=True)),
    ],
)
@pytest.mark.parametrize("prefer", ["cpu", "gpu"])
def test_a_backward_op_with_no_cpu_kernel_of_its_own(device, op, fn, prefer):
    needs_modes()
    x = image(device, grad=True)
    healthy = gradient(fn, x)
    with fallbackguard.testing.refuse(op), enabled(prefer=prefer):
        assert_same(gradient(fn, x), healthy, 1e-3)
    assert [(record.op, record.route) for record in fallbackguard.report()] == [(op, prefer)]


@pytest.mark.parametrize("layer", ["attention", "LSTM", "LSTMCell", "GRU without cuDNN"])
def test_the_cure_for_a_fused_backward_op_works(device, layer, monkeypatch):
    needs_modes()
    monkeypatch.setattr(torch.backends.cudnn, "enabled", "without" not in layer)
    x = image(device, 2, 3, 8, grad=True)
    if layer == "attention":
        op, module = (
            "_scaled_dot_product_efficient_attention_backward",
            torch.nn.MultiheadAttention(8, 2).cuda(),
        )
    else:
        ops = {"LSTM": "_cudnn_rnn_backward", "LSTMCell": "_thnn_fused_lstm_cell_backward_impl"}
        op, module = (
            ops.get(layer, "_thnn_fused_gru_cell_backward"),
            getattr(torch.nn, layer.split()[0])(8, 4).cuda(),
        )

    def fn(x):
        if layer == "attention":
            return module(x, x, x, need_weights=False)[0]
        return module(x[0] if layer == "LSTMCell" else x)[0]

    healthy = gradient(fn, x)
    with fallbackguard.testing.refuse(op):
        with pytest.raises(FallbackError, match=op) as caught, enabled():
            gradient(fn, x)
        with enabled(force=forced_by(caught.value)):
            assert_same(gradient(fn, x), healthy, 1e-3)


@pytest.mark.parametrize("kernels", ["elementwise", "."])
def test_a_thin_slice_is_rescued_whatever_else_is_refused(kernels):
    big = torch.rand(300, 9000)
    there, expected = big.cuda(), big.clone()
    expected[:, 3] *= 2
    with refusing(kernels), enabled():
        there[:, 3].mul_(2)
    assert torch.equal(there.cpu(), expected)
