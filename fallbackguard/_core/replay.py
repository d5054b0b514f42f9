"""Trying a failed op once more, to learn whether it is to blame and what it had written."""

import functools
from typing import Callable, List, Optional, Set

import torch

from .._compat.devices import CPU, is_accelerator
from .._compat.modes import unseen_by_hooks
from .._compat.tensors import is_plain_memory, storage_key
from .._cpu import copies, rng
from .._cpu.arguments import HostArguments, HostCopy, geometry
from .._launch.failures import PATTERN, Failure
from . import blame, containers, explain
from .calls import Call
from .ops import Args, Kwargs
from .state import state
from .thread import HOST, PROBE, thread


def _copied(tensors: List[torch.Tensor], device: torch.device) -> List[torch.Tensor]:
    detached = [tensor.detach() for tensor in tensors]
    return thread.call(lambda: copies.copy_to(detached, device, clones_slices=True), mode=HOST)


def _contents(tensors: List[torch.Tensor]) -> List[Optional[bytes]]:
    return list(map(copies.contents, _copied(tensors, CPU))) if tensors else []


class Replay:
    """Finds what a failed op has changed, by trying it again. The op is no code of the user's.

    Making a `Replay` raises `CannotFallBack` if one of torch's ops proves innocent.
    """

    def __init__(self, call: Call, failure: Failure) -> None:
        self._call = call
        self._failure = failure
        self._written: Optional[Set[int]] = None
        # Running out of memory is never another op's fault, and a pattern sets no last error.
        is_certain = call.key in state.decisions.failures or failure.kind in ("oom", PATTERN)
        if call.op.is_builtin and not is_certain:
            self._written_by_try()

    def still_to_write(
        self, arguments: HostArguments, changed: List[HostCopy], only_fills: Callable[[], bool]
    ) -> List[HostCopy]:
        if not changed:
            return changed
        op, written = self._call.op, self._written_by_try()
        if op.is_builtin and op.facts.keeps_statistics:  # The try had finished updating them.
            return [copy for copy in changed if id(copy.original) not in written]
        if written - self._pure_outputs():
            raise explain.changed_its_input(op)
        return changed

    def require_nothing_written(self) -> None:
        """Raise `CannotFallBack` unless the call could simply be made again."""
        if self._written_by_try():
            raise explain.changed_its_input(self._call.op)

    def _written_by_try(self) -> Set[int]:
        """Return the ids of the arguments that the try wrote to. The first call replays the op."""
        if self._written is None:
            self._written = self._replay()
        return self._written

    def _replay(self) -> Set[int]:
        """Try the op again, on scratch copies if it may write, and see which of those change."""
        call, op = self._call, self._call.op
        originals, scratch = [], []
        if call.device is not None and op.may_write(call.kwargs):
            originals = [tensor for tensor in call.tensors if is_accelerator(tensor.device)]
            scratch = _copied(originals, call.device)
        given = containers.replaced(
            (call.args, call.kwargs), dict(zip(map(id, originals), scratch))
        )
        before, layouts = _contents(scratch), list(map(geometry, scratch))
        fails = self._fails(*given)
        if not fails and op.is_builtin and self._failure.kind != "oom":
            raise explain.unchecked(f"before or in {op.name}, which works when tried again")
        if fails and list(map(geometry, scratch)) != layouts:  # As `svd` leaves its V transposed.
            raise explain.changed_its_input(op)
        return {id(t) for t, old, new in zip(originals, before, _contents(scratch)) if old != new}

    def _fails(self, args: Args, kwargs: Kwargs) -> bool:
        """Return whether the op fails on these arguments too. Nothing is rescued or relaunched."""
        op, also = self._call.op, state.options().also
        rng_state = rng.save(op, args, kwargs) if op.may_use_rng else None
        run = functools.partial(op.fn, *args, **kwargs)
        try:
            with unseen_by_hooks():
                blame.checked(op, lambda: thread.call(run, mode=PROBE, rerun=None, op=op), also)
        except blame.Refused:
            return True
        finally:
            rng.restore(rng_state)
        return False

    def _pure_outputs(self) -> Set[int]:
        """Return the ids of `out=` tensors that the op only writes, whose values do not matter."""
        kwargs = self._call.kwargs
        rest = (self._call.args, {name: value for name, value in kwargs.items() if name != "out"})
        read = {storage_key(t) for t in containers.tensors(rest) if is_plain_memory(t)}
        outs = filter(is_plain_memory, containers.tensors(kwargs.get("out")))
        return {id(out) for out in outs if storage_key(out) not in read}
