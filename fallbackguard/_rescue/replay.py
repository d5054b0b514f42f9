"""Trying a failed op once more, to learn whether it is to blame and what it had written."""

from typing import Any, List, Optional, Set

import torch

from .._compat.devices import CPU, is_accelerator
from .._compat.modes import unseen_by_hooks
from .._compat.tensors import is_plain_memory, storage_key
from .._cuda import copies, generators
from .._cuda.flag import flag, leftover
from .._model import containers
from .._model.calls import Call
from .._model.errors import changed_its_input
from .._model.failures import PATTERN, Failure, rescuable
from .._routes.arguments import HostArguments, HostCopy, geometry
from .._routes.cpu import Attempt
from .._state.process import Rerun, state, thread
from . import blame


def _copied(tensors: List[torch.Tensor], device: Any) -> List[torch.Tensor]:
    detached = [tensor.detach() for tensor in tensors]
    return thread.call(lambda: copies.copy_to(detached, device, compacts=True), rerun=Rerun(device))


def _contents(tensors: List[torch.Tensor]) -> List[Any]:
    return list(map(copies.contents, _copied(tensors, CPU))) if tensors else []


class Replay(Attempt):
    def __init__(self, call: Call, failure: Failure) -> None:
        self._call, self._failure = call, failure
        self._spoiled: Optional[Set[int]] = None  # Ids of the arguments that the attempt wrote to.
        # Running out of memory is never another op's fault, and a pattern's errors set no flag.
        is_certain = call.key in state.decisions.failures or failure.kind in ("oom", PATTERN)
        if call.op.is_torchs and not is_certain:
            self._spoiled = self._replay()

    def _replay(self) -> Set[int]:
        """On scratch copies, if the op may write."""
        call, also = self._call, state.options().also
        op, args, kwargs = call.op, call.args, call.kwargs
        writes = op.may_write(kwargs)
        originals = [t for t in call.tensors if writes and is_accelerator(t.device)]
        scratch = _copied(originals, call.device) if originals else []
        args, kwargs = containers.replaced((args, kwargs), dict(zip(map(id, originals), scratch)))
        before, layouts = _contents(scratch), list(map(geometry, scratch))
        draws = generators.save(op, args, kwargs) if op.is_random else None
        try:
            with unseen_by_hooks():
                thread.call(lambda: op.fn(*args, **kwargs), suspended=True, rerun=None)
            failed = flag.take(also) is not None
        except Exception as error:
            if not (
                flag.take(also) or rescuable(error, also) or blame.vague_failure(error, op.name)
            ):
                raise
            failed = True
        generators.restore(draws)
        if not failed and op.is_torchs and self._failure.kind != "oom":
            raise leftover(self._failure, f"before or in {op.name}, which works when tried again")
        if failed and list(map(geometry, scratch)) != layouts:  # As `svd` leaves its V transposed.
            raise changed_its_input(op, self._failure)
        return {id(t) for t, old, new in zip(originals, before, _contents(scratch)) if old != new}

    def still_to_write(self, arguments: HostArguments, changed: List[HostCopy]) -> List[HostCopy]:
        if not changed:
            return changed
        spoiled = self._replay() if self._spoiled is None else self._spoiled
        if self._call.op.keeps_statistics:  # Their update had finished: do not apply it twice.
            return [copy for copy in changed if id(copy.original) not in spoiled]
        if spoiled - self._pure_outputs():
            raise changed_its_input(self._call.op, self._failure)
        return changed

    def wrote_nothing(self) -> bool:
        return not (self._replay() if self._spoiled is None else self._spoiled)

    def _pure_outputs(self) -> Set[int]:
        """`out=` tensors that the op does not also read. It does not matter what they hold."""
        kwargs = self._call.kwargs
        rest = (self._call.args, {name: value for name, value in kwargs.items() if name != "out"})
        read = {storage_key(t) for t in containers.tensors(rest) if is_plain_memory(t)}
        outs = filter(is_plain_memory, containers.tensors(kwargs.get("out")))
        return {id(out) for out in outs if storage_key(out) not in read}
