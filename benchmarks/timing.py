"""Interleaved, warmed up, synchronised timing."""

import contextlib
import statistics
import time
from typing import Callable, Dict, List, NamedTuple

import torch

ROUNDS = 15


class Arm(NamedTuple):
    run: Callable[[], object]
    around: Callable[[], object] = contextlib.ExitStack  # Entered outside the timed stretch.


def _seconds(arm: Arm, calls: int) -> float:
    with arm.around():
        arm.run()
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            arm.run()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls


def measure(
    arms: Dict[str, Arm], stretch: float = 0.02, rounds: int = ROUNDS
) -> Dict[str, List[float]]:
    """Seconds a call, for each arm in each round. The arms take turns at going first."""
    for arm in arms.values():
        _seconds(arm, 1)
    calls = {name: max(1, int(stretch / _seconds(arm, 2))) for name, arm in arms.items()}
    times: Dict[str, List[float]] = {name: [] for name in arms}
    names = list(arms)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(_seconds(arms[name], calls[name]))
    return times


def spread(values: List[float]) -> List[float]:
    """The lower quartile, the median and the upper quartile."""
    ordered = sorted(values)
    return [ordered[len(ordered) // 4], statistics.median(ordered), ordered[-1 - len(ordered) // 4]]


def ratio(times: Dict[str, List[float]], top: str, bottom: str) -> List[float]:
    return spread([a / b for a, b in zip(times[top], times[bottom])])


@contextlib.contextmanager
def all_of(*contexts):
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        yield
