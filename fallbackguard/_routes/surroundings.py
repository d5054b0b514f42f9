"""What Python code can reach and change: its arguments, its closure, its globals and their models.

The failed attempt ran the code as far as the failure, and a run op by op does so again. Whatever
that second run changes on the way, the attempt had changed too, and twice is a wrong answer.
"""

import collections
import functools
import gc
import inspect
import types
import zlib
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

import torch

from .._compat.devices import CPU
from .._compat.tensors import is_plain_memory, is_subclass, memory_of, version
from .._cuda import copies
from .._model import containers, cures, facts
from .._model.calls import Call
from .._model.containers import ATOMS, Entries
from .._model.errors import Obstacle
from .._model.ops import Args, CallableOp, Kwargs, Op
from .._state.thread import HOST, SecondRun, thread
from .arguments import size_in_bytes

# The nearest come first. What lies past these limits is taken to be left alone.
_MOST_OBJECTS = 50_000
_MOST_BYTES = 2**28
_LIBRARIES = ("torch", "numpy", "fallbackguard")  # Their functions keep no state of the program's.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _variables_of(function: types.FunctionType) -> Entries:
    """The function's defaults, its closure, and the globals that it names."""
    if str(function.__module__).partition(".")[0] in _LIBRARIES:
        return [("wrapped", vars(function).get("__wrapped__"))]
    code, known = function.__code__, function.__globals__
    found: Entries = [(name, known[name]) for name in set(_names_in(code)) if name in known]
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        found += [(name, value) for value in gc.get_referents(cell)]  # An empty cell has none.
    return [*found, (0, function.__defaults__), (1, function.__kwdefaults__)]


def _entries(value: Any) -> Entries:
    """What the value holds, with functions and modules looked into too."""
    if isinstance(value, torch.nn.Module):
        return list(vars(value).items())
    if isinstance(value, types.MethodType):
        return [(0, value.__self__), (1, value.__func__)]
    if isinstance(value, types.FunctionType):
        return _variables_of(value)
    if isinstance(value, functools.partial):
        return [(0, value.func), (1, value.args), (2, value.keywords)]
    if isinstance(value, (list, tuple, dict, set)) and len(value) > _MOST_OBJECTS:
        return []
    return containers.entries(value) or []


def _checksum(tensor: torch.Tensor) -> int:
    def read() -> int:
        (host,) = copies.copy_to([tensor.detach()], CPU, compacts=True)
        return zlib.crc32(copies.contents(host.contiguous()) or b"")

    return thread.call(read, mode=HOST)


def _have_same_values(old: object, new: object) -> bool:
    """Whether the tensors in two values are equal, as when a cache is filled again."""
    before, after = containers.tensors(old), containers.tensors(new)
    if not before:
        return True
    shapes = [[tensor.shape for tensor in each] for each in (before, after)]
    return shapes[0] == shapes[1] and list(map(_checksum, before)) == list(map(_checksum, after))


def _keeps_statistics(value: object) -> bool:
    """Whether it is a norm of torch's in training. It updates statistics that it does not read."""
    if not isinstance(value, torch.nn.Module) or not value.training:
        return False
    return type(value).forward.__module__.startswith("torch.nn.") and hasattr(value, "running_mean")


class _Holder(NamedTuple):
    value: object
    entries: Entries
    is_argument: bool

    def has_changed(self) -> bool:
        """Whether it holds other state now. A list in a closure that only grows is a log."""
        now = _entries(self.value)
        if self.is_argument and len(now) != len(self.entries):
            return True
        after = dict(now)
        for key, old in self.entries:
            new = after.get(key, old)
            if new is old:
                continue
            is_count = type(old) is int and isinstance(self.value, torch.nn.Module)
            if (is_count and new != old) or not _have_same_values(old, new):
                return True
        return False


class _Statistic(NamedTuple):
    module: torch.nn.Module
    name: str
    tensor: torch.Tensor
    saved: torch.Tensor


class Surroundings(SecondRun):
    """They are noted after the attempt. `is_restored` tells what undoing that has put back."""

    def __init__(self, call: Call, is_restored: Callable[[object], bool]) -> None:
        self._op = call.op
        self._holders: List[_Holder] = []
        self._versions: List[Tuple[torch.Tensor, Optional[int]]] = []
        self._statistics: List[_Statistic] = []
        self._checksums: List[Tuple[torch.Tensor, int]] = []
        self._memories: Set[Optional[int]] = set()
        self._is_changed = False
        self._is_restored = is_restored
        self._seen: Dict[int, object] = {}
        self._functions: List[object] = [call.op.fn]  # What their closures hold is no argument.
        self._note([call.args, call.kwargs, call.op.bound], is_argument=True)
        self._note(self._functions, is_argument=False)

    def _note(self, roots: List[object], is_argument: bool) -> None:
        queue = collections.deque(roots)
        while queue and len(self._seen) < _MOST_OBJECTS:
            value = queue.popleft()
            if type(value) in ATOMS or id(value) in self._seen:
                continue
            if is_argument and inspect.isroutine(value):
                self._functions.append(value)
                continue
            self._seen[id(value)] = value
            if isinstance(value, torch.Tensor):
                if not is_subclass(value) and is_plain_memory(value):
                    self._versions.append((value, version(value)))
            elif isinstance(value, torch.nn.Module) and _keeps_statistics(value):
                self._save_statistics(value)
            else:
                entries = _entries(value)
                queue.extend([item for _, item in entries])
                if (entries or is_argument) and not self._is_restored(value):
                    self._holders.append(_Holder(value, entries, is_argument))

    def _save_statistics(self, module: torch.nn.Module) -> None:
        for name in _STATISTICS:
            tensor = getattr(module, name, None)
            if tensor is not None:
                saved = thread.call(tensor.detach().clone, mode=HOST)
                self._statistics.append(_Statistic(module, name, tensor, saved))

    def restore_statistics(self) -> None:
        """Give each norm the statistics that the attempt left it with."""
        for each in self._statistics:
            setattr(each.module, each.name, each.tensor)
            thread.call(functools.partial(each.tensor.data.copy_, each.saved), mode=HOST)

    def require_unchanged(self) -> None:
        """Raise `Obstacle` if anything but the norms' statistics has changed."""
        self._is_changed = (
            self._is_changed
            or any(version(tensor) != before for tensor, before in self._versions)
            or any(_checksum(tensor) != before for tensor, before in self._checksums)
            or any(holder.has_changed() for holder in self._holders)
        )
        if self._is_changed:
            raise self._obstacle()

    def _obstacle(self) -> Obstacle:
        reason = (
            "it changes its input, a model or another tensor before the op that fails, and a "
            "second run does that twice"
        )
        if isinstance(self._op, CallableOp):
            return Obstacle(reason, cures.USE_A_SCOPE)
        return Obstacle(reason, cures.never_start(self._op.force_option()))

    def begin_second_run(self) -> None:
        """Look closer, since an extension's writes and those through `.data` count no version."""
        bytes_left = _MOST_BYTES
        for tensor, _ in self._versions:
            self._memories.add(memory_of(tensor))
            if size_in_bytes(tensor) <= bytes_left:
                bytes_left -= size_in_bytes(tensor)
                self._checksums.append((tensor, _checksum(tensor)))
        self._memories.discard(None)

    def see(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        written = facts.written_by(op.name, args, kwargs) if op.is_torchs else []
        if any(memory_of(tensor) in self._memories for tensor in written):
            self._is_changed = True
            raise self._obstacle()

    def reach_failure(self) -> None:
        self.is_repeating = False
        self.restore_statistics()
        self.require_unchanged()

    def end_second_run(self) -> None:
        """Raise `Obstacle` if the run did anything twice, even if its code caught that error.

        A run that met no failure, as of code that was compiled, may have repeated anything.
        """
        if self.is_repeating:
            for each in self._statistics:
                if not _have_same_values(each.saved, getattr(each.module, each.name)):
                    self._is_changed = True
            self.require_unchanged()
        if self._is_changed:
            raise self._obstacle()
