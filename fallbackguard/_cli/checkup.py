"""Trying one kernel, in a process of its own: some extensions exit, or kill the CUDA context."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import re
import warnings
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple, TypeVar

import torch

from .._api import enabled
from .._core.blame import vague_failure
from .._core.environment import environment
from .._core.last_error import last_error
from .._core.state import state
from .._core.thread import HOST, thread
from .._launch import failures
from .._launch.failures import LAUNCH
from .._report.ledger import Row
from .._report.store import EntryKey, entry
from .probes import Probe

TIMEOUT_SECONDS = 300
# The tolerances allow for TF32, and for the CPU's float32 beside a GPU's float64, but not garbage.
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 5e-2, torch.float64: 5e-3}
_KERNEL_WORDS = {"dilated", "undilated", "grouped", "ungrouped", "cudnn", "no-cudnn"}
_NO_SUCH_KERNEL = re.compile(r"not implemented for|not supported on \w+Type for")
T = TypeVar("T")
Finding = Dict[str, Any]


class Died(Exception):
    """The process that tried a kernel gave no answer."""


def isolated(fn: Callable[[], T]) -> T:
    """Return `fn()` from a forked child, which can start CUDA since this process has not."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def answer_from_child() -> None:
        os.dup2(2, 1)  # What a library prints must not land in the doctor's JSON.
        theirs.send(fn())

    process = context.Process(target=answer_from_child)
    process.start()
    theirs.close()
    try:
        if not ours.poll(TIMEOUT_SECONDS):
            raise Died(f"no answer in {TIMEOUT_SECONDS} s")
        answer: T = ours.recv()
        return answer
    except EOFError:
        process.join()
        raise Died(f"the process ended with status {process.exitcode}") from None
    finally:
        process.terminate()
        process.join()


def _on_cpu(fn: Callable[[], List[Any]]) -> List[Any]:
    """Call `fn` as plain CPU work, which no guard and no refusal applies to."""
    return thread.call(fn, mode=HOST)


def _run(probe: Probe, device: Any, dtype: torch.dtype, rounding: Any, backward: bool) -> List[Any]:
    """Return the probe's results or, with `backward`, its first input's gradient, in float64."""
    inputs: List[torch.Tensor] = []

    def make(*shape: int) -> torch.Tensor:
        values = torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))
        inputs.append(values.to(rounding).to(dtype).to(device).requires_grad_(backward))
        return inputs[-1]

    results = probe.run(make)
    if backward:
        weights = make(*results[0].shape).detach()
        results = list(torch.autograd.grad(results[0], inputs[0], weights))
    on_cpu = [result.detach().cpu() for result in results]
    return _on_cpu(lambda: [result.double() for result in on_cpu])


def _agree(found: List[Any], expected: List[Any], dtype: torch.dtype) -> bool:
    return all(
        a.shape == b.shape and bool(((a - b).abs() <= _TOLERANCES[dtype] * (1 + b.abs())).all())
        for a, b in zip(found, expected)
    )


def _try(run: Callable[[], List[Any]], expected: List[Any], dtype: torch.dtype) -> Tuple[str, str]:
    """Return the status of one unguarded run, and what there is to say about it."""
    try:
        found = run()
    except Exception as error:
        failure = vague_failure(error) or failures.classify(str(error))
        if _NO_SUCH_KERNEL.search(str(error)):  # TorchScript puts it on a later line.
            return "ok", ""  # This build has no such kernel to refuse.
        return "refused" if failure.kind == LAUNCH else "error", failure.text
    pending = last_error.take(failures.OPTIONAL_KINDS)
    if pending or not _agree(found, expected, dtype):
        return "silent", pending.text if pending else "its values differ from the CPU's"
    return "ok", ""


def _rescue(
    probe: Probe, device: Any, right: Callable[[], bool]
) -> Tuple[Optional[str], List[Any]]:
    """Return the first options that give the right answer, and the decisions that go with them."""
    from loguru import logger

    logger.disable("fallbackguard")
    rows: List[Row] = []
    state.ledger.on_call.append(lambda row, *_: rows.append(row))
    choices: Dict[str, Any] = {"": {}, "--also no_kernel ": {"also": ["no_kernel"]}}
    for flags, options in {**choices, f"--force {probe.op} ": {"force": [probe.op]}}.items():
        state.reset()
        rows.clear()
        try:
            with enabled(**options):
                if not right():
                    continue
        except Exception:
            continue
        reason = "no_kernel" if "also" in options else LAUNCH
        # The kernel fails whatever the call's other options are, so these decisions name none.
        wide = [EntryKey(row.op, row.dtype, row.options & _KERNEL_WORDS) for row in rows]
        return flags, [entry(each, reason, environment(each.op, str(device))) for each in wide]
    return None, []


def _finding(kernel: str, op: str, package: str, status: str, detail: str = "") -> Finding:
    return {
        "kernel": kernel,
        "op": op,
        "package": package,
        "status": status,
        "detail": detail,
        "dtypes": [],
        "rescue": None,
        "decisions": [],
    }


def _examine(probe: Probe, device: torch.device) -> Iterator[Finding]:
    """Try the probe's forward kernel and then its backward one, in each dtype."""
    warnings.simplefilter("ignore")
    if probe.module and not hasattr(importlib.import_module(probe.module), probe.op):
        return  # Another package's module of that name.
    failed = set()
    for kernel in filter(None, (probe.kernel, probe.backward)):
        backward = kernel == probe.backward
        finding = _finding(kernel, probe.op, probe.package, "ok")
        for dtype in [dtype for dtype in probe.dtypes if dtype not in failed]:

            def run(dtype: torch.dtype = dtype, backward: bool = backward) -> List[Any]:
                return _run(probe, device, dtype, dtype, backward)

            try:
                expected = _on_cpu(
                    functools.partial(_run, probe, "cpu", torch.float32, dtype, backward)
                )
            except Exception as error:
                yield _finding(
                    kernel, probe.op, probe.package, "untested", f"on the CPU: {error}"[:200]
                )
                return
            # The hook keeps a pybind11 function from ending the process, and nothing is rescued.
            with enabled(exclude=[probe.op]) if probe.module else contextlib.ExitStack():
                status, detail = _try(run, expected, dtype)
            if status != "ok":
                failed.add(dtype)
                flags, decisions = _rescue(
                    probe,
                    device,
                    lambda e=expected, d=dtype, r=run: _agree(r(), e, d),  # type: ignore[misc]
                )
                if not finding["dtypes"]:
                    rescue = None if flags is None else f"fallbackguard run {flags}script.py"
                    finding.update(status=status, detail=detail, rescue=rescue)
                finding["dtypes"].append(str(dtype).partition(".")[2])
                finding["decisions"] += decisions
        if backward and finding["status"] == "ok" and len(failed) == len(probe.dtypes):
            finding.update(status="untested", detail="its forward kernel fails")
        yield finding


def examine(probe: Probe, device: torch.device) -> List[Finding]:
    try:
        return isolated(lambda: list(_examine(probe, device)))
    except Died as death:
        return [_finding(probe.kernel, probe.op, probe.package, "crashed", str(death))]
