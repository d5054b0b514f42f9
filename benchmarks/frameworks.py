"""CuPy, Numba, Triton and a plain nvcc library, with kernels that are really too large."""

import functools

import fallbackguard
from fallbackguard import enabled
from tests.gpu import greedy

from .timing import Arm, measure, ratio, spread


def _rounds_for_a_millisecond(launch):
    times = measure({"fits": Arm(functools.partial(launch, "fits", 500))}, rounds=3)
    return int(500 * 1e-3 / min(times["fits"]))


def other_frameworks():
    for name, make in greedy.MAKERS.items():
        launch = make()
        # The first scope hooks a library with its own runtime for good, so it is timed before that.
        small = functools.partial(launch, "small", 1)
        unhooked = measure({"plain": Arm(small)}, rounds=31)["plain"]
        times = measure({"plain": Arm(small), "guarded": Arm(small, enabled)}, rounds=31)
        plain = unhooked if name == "nvcc" else times["plain"]
        more = [1e6 * (b - a) for a, b in zip(plain, times["guarded"])]
        yield "frameworks", name, "a healthy launch, µs", spread([1e6 * each for each in plain])
        yield "frameworks", name, "µs more in a scope", spread(more)

        rounds = _rounds_for_a_millisecond(launch)
        fallbackguard.reset()
        arms = {
            "fits": Arm(functools.partial(launch, "fits", rounds)),
            "relaunched": Arm(functools.partial(launch, "refused", rounds), enabled),
        }
        times = measure(arms, 0.03)
        assert {record.route for record in fallbackguard.report()} == {"relaunch"}
        yield "frameworks", name, "a build that fits, ms", spread([1e3 * t for t in times["fits"]])
        yield "frameworks", name, "relaunched / that build", ratio(times, "relaunched", "fits")


ALL = [other_frameworks]
