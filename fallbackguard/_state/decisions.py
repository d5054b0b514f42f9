"""What is known to fail: in this process's memory, and in decisions files."""

import json
import os
from typing import (
    Any,
    Callable,
    Dict,
    Hashable,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Set,
    Tuple,
    Union,
)

from .._compat.interrupts import pass_on_interrupt
from .._model import legacy
from .._model.calls import LAYOUTS, Key
from .._model.failures import Failure
from .._model.ops import Op
from .._model.options import Options
from .._model.record import Record
from .._model.wording import Wording, wording_of
from . import decision_file
from .counts import Row
from .log import warn


def entry(call: Wording, reason: str, environment: Mapping[str, str]) -> Dict[str, Any]:
    """A decision, as a file holds it."""
    found: Dict[str, Any] = {"op": call.op, "dtype": call.dtype, "options": sorted(call.options)}
    if call.layout:
        found["layout"] = call.layout
    return dict(found, reason=reason, environment=dict(environment))


def _has_options(call: Wording, options: List[str]) -> bool:
    """Whether the call has all of an entry's options."""
    missing = set(options) - call.options
    return not missing or missing <= legacy.old_options(call.layout, call.positions)


class Store:
    """One decisions file. Trouble with it is logged once, and never stops the model."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._by_op: Dict[str, List[Dict[str, Any]]] = {}
        self._stamp: Optional[Tuple[int, ...]] = ()
        self._trouble = ""
        self._complaints: Set[str] = set()

    def refresh(self) -> None:
        """Read the file, unless it is as it was when last read."""
        try:
            status = os.stat(self.path)
            stamp: Optional[Tuple[int, ...]] = (status.st_ino, status.st_mtime_ns, status.st_size)
        except OSError as error:
            pass_on_interrupt(error)
            stamp = None
        if stamp == self._stamp:
            return
        by_op: Dict[str, List[Dict[str, Any]]] = {}
        try:
            entries, self._trouble = decision_file.read(self.path)["decisions"], ""
        except decision_file.UnusableFile as error:
            entries, self._trouble = [], str(error)
            self._complain(error)
        for stored in entries:
            by_op.setdefault(stored["op"], []).append(stored)
            self._check_layout(stored)
        self._by_op, self._stamp = by_op, stamp

    def _check_layout(self, stored: Dict[str, Any]) -> None:
        """Warn of an unknown layout. It is no error, since an older file may use that field."""
        if "layout" in stored and stored["layout"] not in LAYOUTS:
            message = (
                f'In {self.path}, the "layout" of {stored["op"]} is {stored["layout"]!r}, and not '
                f"{' or '.join(map(repr, LAYOUTS))}. The entry applies to every layout."
            )
            self._warn_once(message, message)

    def ops(self) -> List[str]:
        """Return the qualified names of the ops that have entries."""
        return list(self._by_op)

    def covering(self, call: Wording, environment: Mapping[str, str]) -> List[Dict[str, Any]]:
        """The entries that allow this call's rescue, whichever layout they were recorded on."""
        return [
            stored
            for stored in self._by_op.get(call.op, ())
            if stored["dtype"] == call.dtype
            and _has_options(call, stored["options"])
            and stored["environment"] == environment
        ]

    def find(self, call: Wording, environment: Mapping[str, str]) -> Optional[str]:
        """Return the "reason" of an entry for this call in this layout. Another may be healthy."""
        for stored in self.covering(call, environment):
            if stored.get("layout") == call.layout or stored.get("layout") not in LAYOUTS:
                return str(stored["reason"])
        return None

    def lists(self, qualified: str, environment: Mapping[str, str]) -> bool:
        """Whether it has an entry for any call of this op."""
        return any(
            stored["environment"] == environment for stored in self._by_op.get(qualified, ())
        )

    def why_not(self, call: Wording, reason: str, environment: Mapping[str, str]) -> str:
        """Say that the file is unusable or missing, or else which entry would allow the call."""
        if self._trouble:
            return f"The decisions file is unusable. {self._trouble}"
        if self._stamp is None:
            return f"The decisions file is {self.path!r}, and it does not exist."
        wanted = json.dumps(entry(call, reason, environment))
        return (
            f"No entry in {self.path!r} matches. This one would:\n"
            f"  {wanted}\n"
            '  Add it to the file\'s "decisions".'
        )

    def save(self, call: Wording, reason: str, environment: Mapping[str, str]) -> None:
        try:
            decision_file.add(self.path, [entry(call, reason, environment)])
        except decision_file.UnusableFile as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        message = f"{error} The file is left as it is, and decisions are kept in memory."
        self._warn_once(str(error), message)

    def _warn_once(self, error: str, message: str) -> None:
        if error not in self._complaints:
            self._complaints.add(error)
            warn("decisions_file", message, path=self.path, error=error)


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
        self.twins_may_serve: Dict[Op, bool] = {}  # By the pybind11 function that each stands for.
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
        self.saved: Set[Tuple[str, Wording]] = set()
        self._wordings: Dict[Key, Wording] = {}

    def wording(self, key: Key, op: Optional[Op]) -> Wording:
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
