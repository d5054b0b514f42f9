"""A kernel that TorchScript has fused from several ops."""

import torch

import fallbackguard
from fallbackguard import enabled
from fallbackguard.testing import refuse
from fallbackguard.testing._simulated_cuda import check_launch

from ...support import assert_same, image, needs_torch

pytestmark = needs_torch(torch.jit, "script")


def test_a_refused_fused_kernel_is_reported_and_remembered_until_reset(device, monkeypatch):
    @torch.jit.script
    def chain(x):
        return x * 2 + 1

    # No op of the script is refused, but the script as a whole is.
    monkeypatch.setattr(
        "fallbackguard.testing._refusal.check_launch",
        lambda names, **_: check_launch(["fused"] if {"mul", "add"} <= set(names) else []),
    )
    x = image(device)
    with refuse("fused"), enabled():
        assert_same([chain(x), chain(x)], [x * 2 + 1] * 2)
    (record,) = fallbackguard.report()
    assert (record.op, record.route, record.calls) == ("fused kernel of chain", "gpu", 2)
    fallbackguard.reset()
    with enabled():
        chain(x)
    assert not fallbackguard.report()
