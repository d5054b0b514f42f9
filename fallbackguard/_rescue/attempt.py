"""What a failed attempt on the GPU left behind, and whether a rerun is still safe."""

from typing import Any, Dict, List, Optional, Set

import torch

from .. import _compat
from .._cuda import copies as _copies
from .._cuda import generators as _generators
from .._cuda.flag import flag, leftover
from .._model import containers as _containers
from .._model import failures as _classify
from .._model.errors import FallbackError, is_settled
from .._model.failures import Failure
from .._model.ops import CALLABLE, TORCH, Args, Call, Kwargs, Op
from .._routes.transfer import Passenger, Trip, geometry
from .._state import process as _state
from .._state.process import during


def launch(op: Op, args: Args, kwargs: Kwargs) -> Any:
    simulate = _state.simulate
    return op.fn(*args, **kwargs) if simulate is None else simulate(op, args, kwargs)


def versions(args: Args, kwargs: Kwargs) -> Dict[int, Optional[int]]:
    """Version counters of the top-level tensors. A healthy call pays for this, so we stop there."""
    found: Dict[int, Optional[int]] = {}
    for value in (*args, *kwargs.values()) if kwargs else args:
        # Reading a subclass's attributes would call its __torch_function__.
        if type(value) is torch.Tensor or _compat.is_ordinary_tensor(value):
            try:
                found[id(value)] = value._version
            except RuntimeError:  # An inference tensor.
                found[id(value)] = None
    return found


def failure_of(op: Op, error: Exception, also: Any) -> Optional[Failure]:
    # One launch in torch's large sort is unchecked, and cub then reports it under another name.
    if op.kind == TORCH and "sort" in op.name and not is_settled(error):
        if "invalid device ordinal" in str(error):
            return Failure(_classify.LAUNCH, "CUDA error: invalid device ordinal (from cub)")
    return _classify.rescuable(error, also)


class Attempt:
    def __init__(self, op: Op, failure: Failure, also: Any, before: Dict[int, Any]) -> None:
        self._op, self._failure, self._also, self._before = op, failure, also, before
        self._spoiled: Optional[Set[int]] = None  # Ids of the arguments that it wrote to.

    def examine(self, call: Call, args: Args, kwargs: Kwargs, known: bool) -> None:
        """Raise if the op is innocent, or if it has visibly spoiled its own input."""
        op = self._op
        self._arguments = (call, args, kwargs)
        if op.kind == CALLABLE:
            if versions(args, kwargs) != self._before:
                raise self._unsafe()
        elif op.kind == TORCH:
            # Running out of memory is never another op's fault, and a pattern's errors set no flag.
            settled = known or self._failure.kind in ("oom", _classify.PATTERN)
            if not settled:
                self._replay()

    def _replay(self) -> None:
        """Try the op once more, on scratch copies if it may write, and see what it does."""
        op, (call, args, kwargs) = self._op, self._arguments
        scratch: List[torch.Tensor] = []
        originals = [t for t in call.tensors if _compat.is_accelerator(t.device)]
        if op.kind != TORCH or op.may_write(kwargs):
            with torch.no_grad(), during(rerun=call.device):
                scratch = _copies.copy_to(originals, call.device)
                before = _copies.contents_on_device(scratch)
            args, kwargs = _containers.replaced(
                (args, kwargs), dict(zip(map(id, originals), scratch))
            )
        layouts = list(map(geometry, scratch))
        draws = _generators.save(kwargs) if op.random else None
        try:
            with during(probing=True), _compat.unseen_by_hooks():
                launch(op, args, kwargs)
            failed = flag.take(self._also) is not None
        except Exception as error:
            if failure_of(op, error, self._also) is None:
                raise
            failed = True
        _generators.restore(draws)
        if not failed and op.kind == TORCH and self._failure.kind != "oom":
            raise leftover(self._failure, f"before or in {op.name}, which works when tried again")
        if failed and list(map(geometry, scratch)) != layouts:  # As `svd` leaves its V transposed.
            raise self._unsafe()
        self._spoiled = set()
        if scratch:
            with during(rerun=call.device):
                after = _copies.contents_on_device(scratch)
            self._spoiled = {id(t) for t, old, new in zip(originals, before, after) if old != new}

    def still_to_write(self, trip: Trip, changed: List[Passenger]) -> List[Passenger]:
        """Of the changes that the rerun made, those that the failed attempt had not made yet."""
        if self._op.kind == CALLABLE:
            self._check_callable(trip, changed)
            return changed
        if not changed:
            return changed
        if self._spoiled is None:
            self._replay()
        spoiled = self._spoiled or set()
        if self._op.keeps_statistics:  # Their update had finished: do not apply it twice.
            return [passenger for passenger in changed if id(passenger.original) not in spoiled]
        if spoiled - self._pure_outputs():
            raise self._unsafe()
        return changed

    def _pure_outputs(self) -> Set[int]:
        """`out=` tensors that the op does not also read. It does not matter what they hold."""
        _, args, kwargs = self._arguments
        rest = (args, {name: value for name, value in kwargs.items() if name != "out"})
        plain = _compat.is_plain_memory
        read = {_compat.storage_key(t) for t in _containers.tensors(rest) if plain(t)}
        outs = filter(plain, _containers.tensors(kwargs.get("out")))
        return {id(out) for out in outs if _compat.storage_key(out) not in read}

    def _check_callable(self, trip: Trip, changed: List[Passenger]) -> None:
        """A callable may write only where we can prove that its first run did not get so far."""
        for passenger in changed:
            if self._before.get(id(passenger.original)) is None or not passenger.counted:
                raise self._unsafe()
        for original, before, after in trip.changed_containers():
            now = dict(after)
            only_gained_keys = not isinstance(original, list) and all(
                key in now and now[key] is item for key, item in before
            )
            if not only_gained_keys:
                raise self._unsafe()

    def _unsafe(self) -> FallbackError:
        name = self._op.name
        force = "force=True" if self._op.kind == CALLABLE else f"force=[{name!r}]"
        error = FallbackError(
            f"{name} changes its input, and may have done so before it failed. A rerun could then "
            f"give a wrong answer. Pass {force}, so that it never starts on the GPU.\n"
            f"  CUDA said: {self._failure.text}"
        )
        error._is_complete = True
        return error
