"""Run the real rescue loop with no Jetson, and with no GPU."""

from typing import TYPE_CHECKING, ContextManager

if TYPE_CHECKING:
    import torch

    from ._simulated_cuda import Refusal

__all__ = ["device", "refuse"]


def device() -> "torch.device":
    """Return a real GPU if there is one. Otherwise return a simulated device, and log that.

    Before torch 2.5 no device can be simulated. The CPU then plays the accelerator for the rest of
    the process: a rescue copies the arguments, runs on the copies, and copies the results back.
    """
    import torch  # noqa: F401  (Its import must end before that of our modules begins.)

    from ._device_choice import choose

    return choose()


def refuse(*ops: str) -> "ContextManager[Refusal]":
    """Make these ops fail on `device()` for a `with` block, in every thread.

    The ops fail as on a Jetson. torch's and torchvision's ops raise. Other extensions' ops return
    garbage and leave the error for the next op. The block's value has a `count` of the refusals.

    "conv2d[dilated]" refuses only the calls that have this word among a record's `options`.
    "*" refuses every op.
    """
    import torch  # noqa: F401

    from ._refusal import refusing

    return refusing(ops)
