"""Whether a second run of Python code repeats a change to the state round it.

The failed attempt ran the code as far as the failure, and a run op by op does so again. Whatever
that second run changes on the way, the attempt had changed too, and twice is a wrong answer.
"""

import collections
import contextlib
import functools
import inspect
import zlib
from typing import Callable, Dict, List, NamedTuple, Optional, Set, Tuple

import torch

from .._compat.devices import CPU
from .._compat.interrupts import pass_on_interrupt
from .._compat.objects import instances_of
from .._compat.tensors import (
    identity_of,
    is_ordinary_tensor,
    is_plain_memory,
    taken_back,
    without_subclasses,
)
from .._cuda import copies
from .._model import containers, cures, facts, reach, readers
from .._model.calls import Call
from .._model.containers import ATOMS, Entries
from .._model.errors import Obstacle
from .._model.ops import Args, CallableOp, Kwargs, Op
from .._model.readers import Reader
from .._state.thread import HOST, SecondRun, thread
from .arguments import size_in_bytes

_MOST_BYTES = 2**28  # So much is compared by its contents, the nearest first.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_MISSING = object()


def _checksum(tensor: torch.Tensor) -> int:
    def read() -> int:
        (host,) = copies.copy_to([tensor.detach()], CPU, compacts=True)
        return zlib.crc32(copies.contents(host.contiguous()) or b"")

    return thread.call(read, mode=HOST)


def _keeps_statistics(module: torch.nn.Module) -> bool:
    """Whether it is a norm of torch's in training. It updates statistics that it does not read."""
    is_torchs = str(getattr(reach.forward_of(module), "__module__", "")).startswith("torch.nn.")
    return is_torchs and vars(module).get("training") is True and hasattr(module, "running_mean")


def _reader_of(value: object) -> Optional[Reader]:
    if isinstance(value, torch.Generator):
        return lambda generator: generator.get_state().tolist()
    return readers.checksum if containers.is_numpy_array(value) else readers.reader_of(value)


def _by_memory(tensors: List[torch.Tensor]) -> Dict[int, torch.Tensor]:
    """The tensors, but for gradients: no run that has added to those is followed by another."""
    ordinary = list(filter(is_ordinary_tensor, tensors))
    gradients = {id(tensor.grad) for tensor in ordinary if tensor.is_leaf}
    found = {}
    for tensor in ordinary:
        if id(tensor) not in gradients:
            with contextlib.suppress(RuntimeError):  # A compiler's placeholder has no memory.
                found[identity_of(tensor)] = tensor
    return found


class _Holder(NamedTuple):
    """An object, and what it held before the second run."""

    value: object
    entries: Entries
    # It is part of an argument or of a model, where any change counts. Elsewhere, as in a closure,
    # a counter or a list is taken for a log, and only a change to tensors counts.
    is_state: bool


class _Statistic(NamedTuple):
    """One running statistic of a norm, and its values before the second run."""

    module: torch.nn.Module
    name: str
    tensor: torch.Tensor
    saved: torch.Tensor

    def restore(self) -> None:
        setattr(self.module, self.name, self.tensor)
        thread.call(functools.partial(self.tensor.data.copy_, self.saved), mode=HOST)


class Surroundings(SecondRun):
    """They are noted after the attempt. `is_restored` tells what undoing that has put back."""

    def __init__(self, call: Call, is_restored: Callable[[object], bool]) -> None:
        self._call = call
        self._is_restored = is_restored
        self._seen: Dict[int, object] = {}
        self._holders: List[_Holder] = []
        self._tensors: List[torch.Tensor] = []
        self._norms: List[torch.nn.Module] = []
        self._readings: List[Tuple[object, Reader, object]] = []
        self._earlier: Dict[int, torch.Tensor] = {}  # By memory, each tensor from before the run.
        self._statistics: Dict[int, List[_Statistic]] = {}  # By memory, those of its norm.
        self._updated: List[_Statistic] = []  # Those that the second run has written to.
        self._read: Set[int] = set()  # The memories that its ops have been given.
        self._is_changed = False
        self._note([call.args, call.kwargs, call.op.bound], is_state=True)
        self._note([call.op.fn], is_state=False)

    def has_model_on_gpu(self) -> bool:
        """Whether the code can reach weights that a rerun on the CPU would not be given."""
        moved = set(map(id, self._call.tensors))
        weights = [each for each in self._tensors if isinstance(each, torch.nn.Parameter)]
        return any(each.device.type != "cpu" and id(each) not in moved for each in weights)

    def _note(self, roots: List[object], is_state: bool) -> None:
        """Note all that the roots lead to, the nearest first."""
        queue = collections.deque((root, is_state) for root in roots)
        while queue and len(self._seen) < reach.MOST_ENTRIES:
            value, is_state = queue.popleft()
            if type(value) in ATOMS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if isinstance(value, torch.Tensor):
                if is_ordinary_tensor(value) and is_plain_memory(value):
                    self._tensors.append(value)
            elif isinstance(value, torch.nn.Module) and _keeps_statistics(value):
                self._norms.append(value)
                queue.extend([(weight, True) for weight in value.parameters()])
            else:
                is_state = isinstance(value, torch.nn.Module) or (
                    is_state and not inspect.isroutine(value)
                )
                entries = reach.entries(value)
                queue.extend([(item, is_state) for _, item in entries])
                if not self._is_restored(value):
                    self._holders.append(_Holder(value, entries, is_state))

    def begin_second_run(self) -> None:
        """Look closer and wider, which takes too long for a call that the CPU serves."""
        tensors = instances_of(torch.Tensor)
        reachable = len(self._tensors)
        self._note(instances_of(torch.nn.Module), True)
        del self._tensors[reachable:]  # Another thread may be training those other models.
        with without_subclasses():
            tensors = list(map(taken_back, tensors))
        self._earlier = _by_memory(tensors)
        for norm in self._norms:
            self._save_statistics(norm)
        self._read_contents()

        # A model that keeps the last frame has been given this one by the attempt.
        given = set(map(identity_of, self._call.tensors))
        for holder in self._holders:
            if isinstance(holder.value, torch.nn.Module):
                kept = [item for _, item in holder.entries if isinstance(item, torch.Tensor)]
                if not given.isdisjoint(map(identity_of, kept)):
                    reason = "a model keeps its input, and a second run would meet that twice"
                    raise Obstacle(reason, cures.USE_A_SCOPE)

    def _save_statistics(self, norm: torch.nn.Module) -> None:
        found = []
        for name in _STATISTICS:
            tensor = getattr(norm, name, None)
            if tensor is not None and is_ordinary_tensor(tensor):
                saved = thread.call(tensor.detach().clone, mode=HOST)
                found.append(_Statistic(norm, name, tensor, saved))
        self._statistics.update({identity_of(each.tensor): found for each in found})

    def _read_contents(self) -> None:
        """Note what may change with no op of torch's: arrays, iterators, an extension's outputs."""
        bytes_left = _MOST_BYTES
        for tensor in self._tensors:
            if size_in_bytes(tensor) <= bytes_left and tensor.device.type != "meta":
                bytes_left -= size_in_bytes(tensor)
                self._readings.append((tensor, _checksum, _checksum(tensor)))
        for holder in self._holders:
            try:
                reader = _reader_of(holder.value)
                if reader is not None and getattr(holder.value, "nbytes", 0) <= _MOST_BYTES:
                    self._readings.append((holder.value, reader, reader(holder.value)))
            except Exception as error:  # It cannot be read, like an array of dates.
                pass_on_interrupt(error)
                continue

    def see(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        self._read.update(map(identity_of, containers.tensors((args, kwargs))))
        written = facts.written_by(op.name, args, kwargs) if op.is_torchs else []
        for memory in map(identity_of, written):
            if memory in self._statistics:
                self._updated += self._statistics[memory]
            elif memory in self._earlier:
                raise self._obstacle()

    def reach_failure(self) -> None:
        self.is_repeating = False
        for statistic in self._updated:
            statistic.restore()
        self.require_unchanged()
        self._earlier.clear()

    def end_second_run(self) -> None:
        """Raise `Obstacle` if the run did anything twice, even if its code caught that error.

        A run that met no failure, as of code that was compiled, may have repeated anything.
        """
        if self.is_repeating:
            self.require_unchanged()
        if self._is_changed or (self.is_repeating and self._updated):
            raise self._obstacle()

    def require_unchanged(self) -> None:
        """Raise `Obstacle` if anything but the norms' statistics has changed."""
        if any(reader(value) != before for value, reader, before in self._readings):
            raise self._obstacle()
        if any(map(self._has_changed, self._holders)):
            raise self._obstacle()

    def _has_changed(self, holder: _Holder) -> bool:
        now = reach.entries(holder.value)
        if len(now) != len(holder.entries):
            return holder.is_state or self._was_read([item for _, item in holder.entries])
        after = dict(now)
        for key, old in holder.entries:
            new = after.get(key, _MISSING)
            if new is not old and not self._is_same_again(old, new, holder.is_state):
                return True
        return False

    def _was_read(self, value: object) -> bool:
        return not self._read.isdisjoint(map(identity_of, containers.tensors(value)))

    def _is_same_again(self, old: object, new: object, is_state: bool) -> bool:
        """Whether putting `new` in place of `old` is harmless, as when a cache is filled again."""
        before, after = containers.tensors(old), containers.tensors(new)
        if not before and not after:
            return not is_state or (
                type(old) is type(new) and (type(old) not in ATOMS or old == new)
            )
        if self._was_read(old) or [t.shape for t in before] != [t.shape for t in after]:
            return False
        return list(map(_checksum, before)) == list(map(_checksum, after))

    def _obstacle(self) -> Obstacle:
        self._is_changed = True
        op = self._call.op
        reason = (
            "it changes its input, a model or another tensor before the op that fails, and a "
            "second run does that twice"
        )
        if isinstance(op, CallableOp):
            return Obstacle(reason, cures.USE_A_SCOPE, is_final=True)
        return Obstacle(reason, cures.never_start(op.force_option()), is_final=True)
