"""What is known to fail: in this process's memory, and in decisions files."""

from typing import (
    Callable,
    Dict,
    Hashable,
    List,
    NamedTuple,
    Optional,
    Set,
    Tuple,
    Union,
)

from .._model.calls import Key
from .._model.failures import Failure
from .._model.ops import (
    Function,
    Op,
)
from .._model.options import Options
from .._model.record import Record
from .ledger import Row
from .store import EntryKey, Store
from .wording import wording_of


class Relaunch(NamedTuple):
    """A relaunch that has been decided on, and that a later launch can repeat at once."""

    options: Options  # Those under which it was allowed.
    prepared: Hashable  # What `ways.prepare` gave.
    key: Key
    record: Record


class Capped(NamedTuple):
    """A kernel that has been compiled again, with a cap on its registers."""

    function: int
    cap: int


class Narrower(NamedTuple):
    """A smaller block, and what to multiply the grid by so that all of the work is still done."""

    block: Tuple[int, ...]
    growth: Tuple[int, ...]  # In x and y.


class Repeat(NamedTuple):
    """A narrowing that is made again with no second judgement, and how it is counted."""

    options: Options  # Those under which it was allowed.
    narrower: Narrower
    row: Row
    describe: Callable[[], Record]


class Decisions:
    """All that failures have taught this process. `reset()` replaces it."""

    def __init__(self) -> None:
        self.failures: Dict[Key, Failure] = {}
        self.oversized: Dict[Tuple[Key, Hashable], Failure] = {}  # Each with its call's sizes.
        self.names: Set[str] = set()  # Of the ops in those two.
        # By an op's qualified name and variant, the routes that declined while a later one served.
        self.demoted: Dict[Tuple[str, Hashable], Set[str]] = {}
        self.refused_gpu_substitutes: Set[Key] = set()
        self.twins_may_serve: Dict[Function, bool] = {}
        self.logged_obstacles: Set[Tuple[str, str]] = set()
        self.relaunches: Dict[Hashable, Relaunch] = {}
        # By context, kernel and block size: the kernel's second copy, or why there can be none.
        self.capped: Dict[Hashable, Union[Capped, str]] = {}
        # By GPU, kernel and block size: the smaller blocks that may fit, or why there are none.
        self.narrowed: Dict[Hashable, Union[List[Narrower], str]] = {}
        self.repeats: Dict[Hashable, Repeat] = {}
        self.narrowed_first: Set[int] = set()  # torch's kernels whose ops the CPU could not serve.
        self.narrowed_ops: Set[str] = set()  # The qualified names of those with a narrowed kernel.
        self.stores: Dict[str, Store] = {}
        self.saved: Set[Tuple[str, EntryKey]] = set()
        self._wordings: Dict[Key, EntryKey] = {}

    def wording(self, key: Key, op: Optional[Op]) -> EntryKey:
        """`wording_of`, remembered, since each healthy call of a listed op asks."""
        if key not in self._wordings:
            self._wordings[key] = wording_of(key, op)
        return self._wordings[key]

    def store(self, path: str) -> Store:
        if path not in self.stores:
            store = Store(path)
            store.refresh()
            self.stores.setdefault(path, store)
        return self.stores[path]
