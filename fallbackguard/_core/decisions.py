"""What failures have taught this process: which calls skip the GPU, and what not to try again."""

import contextlib
import inspect
from typing import TYPE_CHECKING, Dict, FrozenSet, Hashable, NamedTuple, Optional, Set, Tuple

from .._launch.failures import Failure
from .._report.store import LAYOUTS, EntryKey, Store
from . import facts
from .ops import Function, Op
from .thread import Guard

if TYPE_CHECKING:
    from .calls import Call

NO_DEVICE = "the GPU"  # A key's device, if no argument of the call is on one.
_MOST_OVERSIZED = 2000
_MOST_MODES = 8


class Key(NamedTuple):
    """What picks a kernel. Sizes are left out, so that inputs of every size share a decision."""

    op: str  # With its namespace: "torch_cluster::radius".
    device: str
    dtype: str
    options: FrozenSet[str] = frozenset()
    variant: Hashable = None


class Decisions:
    """What failures have taught us. `reset()` replaces the one instance, `state.decisions`."""

    def __init__(self) -> None:
        self.failures: Dict[Key, Failure] = {}
        self._oversized: Dict[Tuple[Key, Hashable], Failure] = {}  # Each with its call's sizes.
        self.names: Set[str] = set()  # Of the ops in `failures` and `_oversized`.
        self.without_cpu_path: Set[str] = set()  # The qualified names of ops that the CPU failed.
        self.refused_gpu_substitutes: Set[Key] = set()
        # By each pybind11 function that was compared with our substitute. "" if the two agree.
        self.why_unlike_ours: Dict[Function, str] = {}
        self.logged_reasons: Set[Tuple[str, str]] = set()
        self.saved: Set[Tuple[str, Key]] = set()  # Each with the path of its decisions file.
        self._function_keys: Dict[str, Set[Key]] = {}  # By a guarded function's qualified name.
        self._stores: Dict[str, Store] = {}
        self._entry_keys: Dict[Key, EntryKey] = {}

    def under(self, guard: Optional[Guard], call: "Call") -> "Call":
        """Give a call its key under this guard. Each guarded function has decisions of its own."""
        op = call.op
        if len(self._function_keys.get(op.qualified, ())) >= _MOST_MODES:
            call = call.without_strings()  # So many strings are data, and not modes.
        if guard is None or guard.name is None:
            return call
        return call._replace(key=call.key._replace(variant=(op.variant, guard.name)))

    def note_rescued(self, call: "Call") -> None:
        if call.op.runs_users_code:
            self._function_keys.setdefault(call.op.qualified, set()).add(call.key)

    def remember(self, call: "Call", failure: Failure) -> None:
        """Have later calls like this one skip the GPU."""
        self.names.add(call.op.name)
        if failure.is_oversized:
            if len(self._oversized) >= _MOST_OVERSIZED:
                self._oversized.clear()
            self._oversized[call.key, call.sizes()] = failure
        else:
            self.failures[call.key] = failure

    def recall(self, call: "Call") -> Optional[Failure]:
        """Return the failure of an earlier call like this one, if there was one."""
        known = self.failures.get(call.key)
        if known is None and self._oversized:
            return self._oversized.get((call.key, call.sizes()))
        return known

    def entry_key(self, key: Key, op: Optional[Op]) -> EntryKey:
        """Return `wording_of(key, op)`, cached, since each healthy call of a listed op asks."""
        if key not in self._entry_keys:
            self._entry_keys[key] = wording_of(key, op)
        return self._entry_keys[key]

    def store(self, path: str) -> Store:
        """Return the decisions file at this path."""
        if path not in self._stores:
            store = Store(path)
            store.refresh()
            self._stores.setdefault(path, store)
        return self._stores[path]


def _name_in_signature(fn: Function, place: int) -> Optional[str]:
    with contextlib.suppress(TypeError, ValueError, IndexError):  # A builtin may have no signature.
        parameter = list(inspect.signature(fn).parameters.values())[place]
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            return parameter.name
    return None


def _name_in_schemas(qualified: str, place: int, value: str) -> Optional[str]:
    """Return the name of an argument, if the overloads that could take its value agree on one."""
    candidates = []
    for arguments in facts.arguments_of(qualified):
        takes_tensors = any("Tensor" in each.kind for each in arguments)  # Others are for scripts.
        if takes_tensors and place < len(arguments) and arguments[place].is_positional:
            candidates.append(arguments[place])
    if value in ("True", "False"):
        fitting = [each for each in candidates if each.kind.startswith("bool")]
    elif value.startswith("torch."):
        fitting = [each for each in candidates if "dtype" in each.name]
    else:
        fitting = [each for each in candidates if each.kind.startswith("str")]
    names = {each.name for each in fitting}
    return names.pop() if len(names) == 1 else None


def _argument_name(op: Optional[Op], index: int, value: str) -> str:
    """Name a positional argument: "align_corners" or, if it has no name, "args[2]"."""
    if op is not None and op.forward is not None:  # A step gets its forward op's arguments.
        op = op.forward
    name = None
    if op is not None and op.runs_users_code:
        name = _name_in_signature(op.native, index)
    elif op is not None:
        name = _name_in_schemas(op.qualified, index, value)
    return name or f"args[{index}]"


def wording_of(key: Key, op: Optional[Op]) -> EntryKey:
    """Describe a call with this key as a decisions file does. A kernel's key has no op."""
    options, positions = set(), set()
    for option in key.options.difference(LAYOUTS):
        index, _, value = option.partition("=")
        if index.isdecimal():
            option = f"{_argument_name(op, int(index), value)}={value}"
            positions.add((int(index), option))
        options.add(option)
    layout = "".join(key.options.intersection(LAYOUTS))
    return EntryKey(key.op, key.dtype, frozenset(options), layout, frozenset(positions))
