"""Each kernel of each case, refused in turn, forward and backward.

tests/mock_cuda/with-mock python -m tests.mock_cuda.sweep [CASE ...]
"""

import collections
import contextlib
import re
import sys
from typing import NamedTuple

import mock_cuda
import torch

import fallbackguard

from .cases import CASES, NO_CPU_KERNEL


class Row(NamedTuple):
    case: str
    direction: str
    kernel: str
    threads: int
    outcome: str  # "rescued", "error" for a FallbackError, "raw" for any other, or "silent".
    detail: str


@contextlib.contextmanager
def refusing(kernel):
    mock_cuda.refuse("^" + re.sub(r"([][(){}*+?.\\^$|])", r"\\\1", kernel) if kernel else "")
    try:
        yield
    finally:
        mock_cuda.refuse("")


def run(name, device, direction, kernel=""):
    """The forward results or the gradients, and the launches of that pass."""
    fn, *given = CASES[name]
    torch.manual_seed(0)
    mock_cuda.wipe_memory()  # Some host code reads what a kernel wrote. Let that always be zeros.
    args = [
        arg.clone().to(device)
        if torch.is_tensor(arg)
        else torch.rand(arg).to(device).requires_grad_()
        for arg in given
    ]
    mock_cuda.launches()
    with refusing(kernel if direction == "forward" else ""):
        result = fn(*args)
    results = list(result) if isinstance(result, tuple) else [result]
    if direction == "forward":
        results += [arg for arg in args if not arg.requires_grad]  # The op may have changed them.
    elif results[0].requires_grad:
        weights = torch.rand(results[0].shape).to(results[0].dtype).to(device)
        mock_cuda.launches()
        with refusing(kernel):
            leaves = [arg for arg in args if arg.requires_grad]
            results = torch.autograd.grad(results[0], leaves, weights)
    else:
        return [], []
    return [host_copy(tensor) for tensor in results], mock_cuda.launches()


def host_copy(tensor):
    """`cpu()` would launch a kernel for a tensor that is not contiguous."""
    size = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
    flat = tensor.detach().as_strided((size,), (1,), tensor.storage_offset()).cpu()
    return flat.as_strided(tensor.shape, tensor.stride())


def judge(name, direction, kernel, expected):
    fallbackguard.reset()
    before = mock_cuda.refused_count()
    try:
        with fallbackguard.enabled():
            found, _ = run(name, "cuda", direction, kernel)
    except Exception as error:
        is_clear = isinstance(error, fallbackguard.FallbackError)
        return "error" if is_clear else "raw", " ".join(str(error).split())[:400]
    is_right = len(found) == len(expected) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and torch.allclose(a.double(), b.double(), 1e-4, 1e-5)
        for a, b in zip(found, expected)
    )
    assert mock_cuda.refused_count() > before, f"{name} did not launch {kernel} again"
    return ("rescued" if is_right and fallbackguard.report() else "silent"), ""


def launches_of(name, direction):
    try:
        return run(name, "cuda", direction)[1]
    except IndexError:  # The host code cannot go on with those zeros.
        return mock_cuda.launches()


def sweep(name):
    rows = []
    for direction in ("forward", "backward"):
        expected = [] if name in NO_CPU_KERNEL else run(name, "cpu", direction)[0]
        blocks = {}
        for line in launches_of(name, direction):
            threads, _, kernel = line.partition(" ")
            blocks[kernel] = max(blocks.get(kernel, 0), int(threads))
        for kernel, threads in blocks.items():
            rows.append(
                Row(name, direction, kernel, threads, *judge(name, direction, kernel, expected))
            )
    return rows


if __name__ == "__main__":
    from loguru import logger

    logger.disable("fallbackguard")
    counts = collections.Counter()
    for case in sys.argv[1:] or CASES:
        for row in sweep(case):
            counts[row.direction, row.outcome] += 1
            if row.outcome != "rescued":
                print(*row[:2], row.kernel[:50], *row[3:], sep=" | ", flush=True)
    print(f"torch {torch.__version__}, {len(sys.argv[1:] or CASES)} cases:", sorted(counts.items()))
