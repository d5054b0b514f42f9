"""Watching a backward pass node by node, on a torch that has no dispatch modes.

Old torch leaves many launches unchecked, and their errors sit on autograd's thread, where only a
hook can read them. Nothing is rescued here: the pass is stopped, and the op is named.
"""

import atexit
import contextlib
import functools
import os
import re
from typing import Any, Callable, Dict, List, Set, Tuple, TypeVar

import torch

from .._compat.autograd import nodes_under, root_nodes
from .._compat.devices import cuda_started
from .._compat.interrupts import bracket
from .._cuda.flag import flag
from .._model import cures, failures
from .._model.errors import FallbackError, unclaimed
from .._model.failures import Failure
from .._rescue.blame import vague_failure
from .._state.process import state, thread
from .recompute import new_node
from .table import table

T = TypeVar("T")
# Nodes that are named after an inner op, and what the user called.
_CALLED = {
    **dict.fromkeys(("copy", "to_copy"), "to"),
    **dict.fromkeys(("fused_dropout", "native_dropout"), "dropout"),
    **dict.fromkeys(("cpp_function", "differentiable_graph"), "scripted code"),
    "copy_slices": "index_put_",
    "rrelu_with_noise": "rrelu",
    "s_where": "where",
}


def _op_of(node: Any) -> str:
    """`IndexSelectBackward0` is the node of `index_select`."""
    words = re.sub(r"Backwards?\d*$", "", type(node).__name__)
    name = re.sub(r"(?<=\w)(?=[A-Z][a-z]|L\d)", "_", words).lower()
    return _CALLED.get(name, name)


def _cannot_rescue(failure: Failure, suspects: List[Any]) -> FallbackError:
    name, explanation = _explain(suspects)
    error = unclaimed(failure, f"A kernel launch was refused in the backward pass, {explanation}")
    error._op = name
    return error


def _explain(suspects: List[Any]) -> Tuple[str, str]:
    functions = [
        n._forward_cls for n in suspects if cures.is_users(getattr(n, "_forward_cls", None))
    ]
    if functions:
        name, cure = f"{functions[0].__name__}.backward", cures.for_function(functions[0])
        return name, f"in {name}, where it could not be rescued. {cure}"
    names = sorted(set(map(_op_of, suspects)))
    # A node does not tell whether its op was the in-place one.
    known = {op.name for _, op in list(table.ops.values())}
    ops = [op for name in names for op in (name, name + "_") if op in known]
    cure = "fallbackguard.guard(fn, force=True) on the code that makes that step"
    if ops:
        cure = f"force={cures.among(ops, state.ops_seen)}, or the op that calls it"
    return " or ".join(f"{name}_backward" for name in names), (
        f"at the step of {' or '.join(names)}, which this torch cannot rescue. Run the forward op "
        f"on the CPU, and its backward follows: {cure}. For scripted code, set PYTORCH_JIT=0 first."
    )


def _on_autograd_s_thread(device: str, node_for: Callable[[torch.Tensor], Any]) -> None:
    """Run a backward pass of one node, which launches nothing."""

    def run() -> None:
        with torch.enable_grad():
            leaf = torch.empty(0, device=device).requires_grad_()
            torch.autograd.grad(node_for(leaf), leaf, leaf.detach())

    if device == "cpu" or cuda_started():
        with contextlib.suppress(RuntimeError):  # The context may be dead.
            thread.call(run, suspended=True)


@functools.lru_cache(maxsize=None)
def _wait_at_exit() -> None:
    """The process aborts if it ends while autograd's threads are still letting go of our hooks."""

    def wait(pid: int) -> None:
        if pid == os.getpid():  # A forked child has no such threads, and would wait for ever.
            for device in ("cpu", "cuda"):
                _on_autograd_s_thread(device, lambda leaf: leaf.view(0))

    atexit.register(wait, os.getpid())


def watch(run: Callable[[], T], roots: Any, also: Any) -> T:
    _wait_at_exit()
    nodes = list(nodes_under(root_nodes(roots)))
    finished: Set[Any] = set()
    handles: List[Any] = []

    def hook_for(node: Any) -> Callable[..., None]:
        def after(*gradients: Any) -> None:
            failure = flag.take(also) if flag.may_be_set else None
            if failure:
                raise _cannot_rescue(failure, [node])
            finished.add(node)

        return after

    def add_hooks() -> None:
        for node in nodes:
            handles.append(node.register_hook(hook_for(node)))

    try:
        return bracket(add_hooks, run, lambda: [handle.remove() for handle in handles])
    except Exception as error:
        if isinstance(error, FallbackError):
            raise
        # thrust raises and leaves the flag set, which would fail the next pass, cure or no cure.
        left: List[Any] = []

        def take(gradients: Any) -> Any:
            left.append(flag.take(also))
            return gradients

        _on_autograd_s_thread("cuda", lambda leaf: new_node([leaf], [leaf], take))
        failure = failures.rescuable(error, also) or next(iter(left), None) or vague_failure(error)
        if failure is None:
            raise
        # The node that raised is among those whose turn had come.
        waiting: Dict[Any, None] = dict.fromkeys(node for node in nodes if node not in finished)
        for node in list(waiting):
            for earlier, _ in node.next_functions:
                waiting.pop(earlier, None)
        raise _cannot_rescue(failure, list(waiting)) from error
