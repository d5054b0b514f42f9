"""Checking a backward pass node by node, on a torch that has no dispatch modes.

Old torch leaves many launches unchecked, and their errors sit on autograd's thread, where only a
hook can read them. Nothing is rescued here: the pass is stopped, and the op is named.
"""

import atexit
import contextlib
import functools
import os
from typing import Callable, Dict, List, Optional, Set, Tuple, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from .._compat.autograd import Node, function_of
from .._compat.optional_torch import cuda_started
from .._core import cures, explain
from .._core.blame import counted, take_leftover, vague_failure
from .._core.facts import is_op_name
from .._core.last_error import last_error
from .._core.names import forward_ops, op_of_node
from .._core.state import state
from .._core.thread import thread
from .._errors import CannotFallBack, FallbackError
from .._launch import failures
from .._launch.failures import Failure, Kinds
from .owners import BackwardPass
from .recompute import Gradients, new_node

T = TypeVar("T")


def _cannot_rescue(failure: Failure, suspects: List[Node]) -> FallbackError:
    """Return the error for a refusal in one of these nodes."""
    reason = "a kernel launch was refused in the backward pass"
    for function in map(function_of, suspects):
        if function is not None and cures.is_user_function(function):
            declined = CannotFallBack(f"{reason}, outside any guard", cures.for_function(function))
            return explain.error_for(f"{function.__name__}.backward", failure, [declined])
    names = sorted({op_of_node(type(node).__name__) for node in suspects})
    # A node does not tell whether its op was the in-place one.
    spellings = [op for name in names for op in (name, name + "_")]
    spellings += [op for name in names for op in forward_ops(name) if op not in spellings]
    ops = list(filter(is_op_name, spellings))
    reason += f", at the step of {' or '.join(names)}, which this torch cannot rescue"
    declined = CannotFallBack(reason, cures.for_old_step(ops, state.ops_seen))
    return explain.error_for(" or ".join(f"{name}_backward" for name in names), failure, [declined])


def _on_autograd_thread(device: str, node_for: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Run a backward pass of one node, which launches nothing."""

    def run() -> None:
        with torch.enable_grad():
            leaf = torch.empty(0, device=device).requires_grad_()
            torch.autograd.grad(node_for(leaf), leaf, leaf.detach())

    if device == "cpu" or cuda_started():
        with contextlib.suppress(RuntimeError):  # The context may be dead.
            thread.call_unguarded(run)


@functools.lru_cache(maxsize=None)
def _wait_at_exit() -> None:
    """Have the process wait for autograd's threads to let go of our hooks, or it would abort."""

    def wait(pid: int) -> None:
        if pid == os.getpid():  # A forked child has no such threads, and would wait for ever.
            for device in ("cpu", "cuda"):
                _on_autograd_thread(device, lambda leaf: leaf.view(0))

    atexit.register(wait, os.getpid())


def _take_on_autograd_thread(also: Kinds) -> Optional[Failure]:
    """Clear the last error of autograd's thread. thrust leaves it set, and the next pass fails."""
    left: List[Optional[Failure]] = []

    def take(gradients: Gradients) -> Gradients:
        left.append(last_error.take(also))
        return gradients

    _on_autograd_thread("cuda", lambda leaf: new_node([leaf], [leaf], take)[0])
    return left[0] if left else None


def _whose_turn_had_come(nodes: List[Node], finished: Set[Node]) -> List[Node]:
    """Return the unfinished nodes that waited for no other. The one that raised is among them."""
    waiting: Dict[Node, None] = dict.fromkeys(node for node in nodes if node not in finished)
    for node in list(waiting):
        for earlier, _ in node.next_functions:
            waiting.pop(earlier, None)
    return list(waiting)


def run_checked(run: Callable[[], T], this: BackwardPass, also: Kinds) -> T:
    """Run the pass, and raise a `FallbackError` that names any step whose launch is refused."""
    _wait_at_exit()
    nodes = list(this.nodes())
    finished: Set[Node] = set()
    unchecked: List[Tuple[Failure, Node]] = []
    handles: List[RemovableHandle] = []

    def after(node: Node) -> None:
        failure = last_error.take(also) if last_error.may_be_set else None
        if failure is not None:
            unchecked.append((failure, node))
            raise RuntimeError(failure.text)
        finished.add(node)

    def hook_for(node: Node) -> Callable[..., None]:
        return lambda *gradients: after(node)  # Old torch wants a hook to have a name.

    try:
        for node in nodes:
            # By the class, since a node of ours may pass the program's hooks on to another.
            handles.append(type(node).register_hook(node, hook_for(node)))
        return run()
    except Exception as error:
        if unchecked:
            raise counted(_cannot_rescue(unchecked[0][0], [unchecked[0][1]])) from None
        left = take_leftover(also)
        left = _take_on_autograd_thread(also) or left
        if isinstance(error, FallbackError) or failures.is_interrupt(error):
            raise
        failure = failures.rescuable(error, also)
        if failure is None and not failures.is_handled(error):
            failure = left or vague_failure(error)
        if failure is None:
            raise
        raise counted(
            _cannot_rescue(left or failure, _whose_turn_had_come(nodes, finished))
        ) from error
    finally:
        for handle in handles:
            handle.remove()
