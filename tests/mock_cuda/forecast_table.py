"""Every case under the Nano's rule, and the forecast's table that follows from them.

This writes the table for the torch that runs it:

scripts/in-env torch1.10 tests/mock_cuda/with-mock python -m tests.mock_cuda.forecast_table
"""

import contextlib
import csv
import functools
from typing import Any, NamedTuple
from unittest import mock

import mock_cuda
import torch

import fallbackguard
from fallbackguard._cli.forecast import table, variants
from fallbackguard._core.thread import GUARDED, thread
from fallbackguard._intercept import patches

from . import nano
from .larger_cases import ALL_CASES
from .sweep import host_copy

DTYPES = (torch.float32, torch.float16, torch.float64)
DIRECTIONS = ("forward", "backward")


def one_pass(name, device, dtype, direction, around=contextlib.ExitStack, rounding=None):
    """The results or the gradients, with `around` that pass. Inputs are exact in `rounding`."""

    def placed(tensor):
        if tensor.is_floating_point():
            tensor = tensor.to(rounding or dtype).to(dtype)
        return tensor.clone().to(device)

    fn, *given = ALL_CASES[name]
    torch.manual_seed(0)
    mock_cuda.wipe_memory()
    args = [
        placed(arg) if torch.is_tensor(arg) else placed(torch.rand(arg)).requires_grad_()
        for arg in given
    ]
    with around() if direction == "forward" else contextlib.ExitStack():
        result = fn(*args)
    result = result[0] if isinstance(result, tuple) else result
    if direction == "forward":
        return [result]
    if not result.requires_grad:
        return []
    weights, leaves = placed(torch.rand(result.shape)), [a for a in args if a.requires_grad]
    with around():
        return torch.autograd.grad(result, leaves, weights)


@contextlib.contextmanager
def noting_calls(kinds):
    def around(op, handler):
        def call(*args, **kwargs):
            if thread.mode is GUARDED:
                kinds[op.name] = kinds.get(op.name) or variants.kind_of(op.name, args, kwargs)
            return handler(*args, **kwargs)

        return call

    with mock.patch.object(patches.table, "_around"):
        patches.table.put_around(around, set())
        yield
    patches.table.fast.clear()
    patches.table.slow.clear()


class Trial(NamedTuple):
    kinds: Any  # By each op that was called, its kind.
    refusals: Any
    routes: Any  # By each op that fell back.
    results: Any
    error: str


def trial(name, dtype, direction, prefer):
    """One pass of a case in a scope. Many raise in half precision, or for the mock's zeros."""
    fallbackguard.reset()
    nano.refusals()
    kinds, results, error = {}, [], ""
    with noting_calls(kinds), fallbackguard.enabled(prefer=prefer):
        try:
            results = one_pass(name, "cuda", dtype, direction, nano.rule)
        except (AttributeError, IndexError, RuntimeError) as raised:
            error = f"{type(raised).__name__}: {raised}"
    refusals = sorted(set(nano.refusals()))
    routes = {record.op: record.route for record in fallbackguard.report()}
    return Trial(kinds, refusals, routes, list(map(host_copy, results if refusals else [])), error)


@functools.lru_cache(maxsize=None)
def trials(name):
    """By dtype and direction, the trial by default and the one that prefers the GPU."""
    found = {}
    for dtype in DTYPES:
        for direction in DIRECTIONS:
            first = trial(name, dtype, direction, "cpu")
            second = trial(name, dtype, direction, "gpu") if first.refusals else first
            found[dtype, direction] = first, second
    return found


def rows():
    """A kind of call gets the rows of the first case of that kind that has a refusal."""
    found = {}
    for name in ALL_CASES:
        for (_, direction), (by_default, on_gpu) in trials(name).items():
            for op, route in by_default.routes.items():
                kind = by_default.kinds[op.partition("_backward")[0]]
                made = [
                    table.RefusedKernel(
                        *kind, direction, *map(str, refusal), route, on_gpu.routes[op]
                    )
                    for refusal in on_gpu.refusals
                ]
                found.setdefault((kind, direction), made)
    return sorted(row for made in found.values() for row in made)


if __name__ == "__main__":
    from loguru import logger

    logger.disable("fallbackguard")
    with open(table.path_of(f"torch{nano.VERSION}"), "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([table.RefusedKernel._fields, *rows()])
