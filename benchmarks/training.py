"""A training step under a Nano's own rule: a block may have 32K registers."""

import functools

import fallbackguard
from fallbackguard import enabled
from tests.gpu import rig, trained_models

from .timing import Arm, all_of, measure, ratio, spread


def training():
    for name in trained_models.NAMES:
        step = trained_models.Training(name, batch=8).step
        on_the_gpu = functools.partial(enabled, prefer="gpu")
        # Healthy arms go first, since a decision would reroute their ops too.
        for case, arm in {
            "in a scope": Arm(step, enabled),
            "rescued": Arm(step, lambda scope=on_the_gpu: all_of(rig.as_on_a_nano, scope)),
        }.items():
            fallbackguard.reset()
            times = measure({"unguarded": Arm(step), case: arm}, 0.06, 11)
            yield "training", name, f"{case} / unguarded", ratio(times, case, "unguarded")
        assert fallbackguard.report()
        yield "training", name, "unguarded, ms", spread([1e3 * t for t in times["unguarded"]])


ALL = [training]
