"""What is known to fail: in this process's memory, and in decisions files."""

import os
from typing import Any, Dict, List, Mapping, Optional, Set, Tuple

from .._model.calls import Key
from .._model.failures import Failure
from . import decision_file
from .log import warn


def entry(key: Key, failure: Failure, environment: Mapping[str, str]) -> Dict[str, Any]:
    return {
        "op": key.op,
        "dtype": key.dtype,
        "options": sorted(key.options),
        "reason": failure.kind,
        "environment": dict(environment),
    }


class Store:
    """One decisions file. Trouble with it is logged once, and never stops the model."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.by_op: Dict[str, List[Dict[str, Any]]] = {}
        self._stamp: Optional[Tuple[int, ...]] = ()
        self._complaints: Set[str] = set()

    def refresh(self) -> None:
        try:
            status = os.stat(self.path)
            stamp: Optional[Tuple[int, ...]] = (status.st_ino, status.st_mtime_ns, status.st_size)
        except OSError:
            stamp = None
        if stamp == self._stamp:
            return
        by_op: Dict[str, List[Dict[str, Any]]] = {}
        try:
            for stored in decision_file.read(self.path)["decisions"]:
                by_op.setdefault(stored["op"], []).append(stored)
        except decision_file.UnusableFile as error:
            self._complain(error)
        self.by_op, self._stamp = by_op, stamp

    def names(self) -> Set[str]:
        return {op.partition("::")[2].rsplit("@", 1)[0] for op in self.by_op}

    def find(self, key: Key, environment: Mapping[str, str]) -> Optional[Failure]:
        for stored in self.by_op.get(key.op, ()):
            if (
                stored["dtype"] == key.dtype
                and key.options.issuperset(stored["options"])
                and stored["environment"] == environment
            ):
                return Failure(stored["reason"], f"listed in {self.path}")
        return None

    def lists(self, qualified: str, environment: Mapping[str, str]) -> bool:
        """Whether it has an entry for any call of this op."""
        return any(stored["environment"] == environment for stored in self.by_op.get(qualified, ()))

    def save(self, key: Key, failure: Failure, environment: Mapping[str, str]) -> None:
        try:
            decision_file.add(self.path, [entry(key, failure, environment)])
        except decision_file.UnusableFile as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        if str(error) not in self._complaints:
            self._complaints.add(str(error))
            message = f"{error} The file is left as it is, and decisions are kept in memory."
            warn("decisions_file", message, path=self.path, error=str(error))


class Decisions:
    def __init__(self) -> None:
        self.failures: Dict[Key, Failure] = {}
        self.names: Set[str] = set()  # Of the ops in `failures`.
        self.failed_stand_ins: Set[Key] = set()
        self.without_cpu: Set[str] = set()  # Extension ops whose rerun failed, by qualified name.
        self.stores: Dict[str, Store] = {}
        self.saved: Set[Tuple[str, Key]] = set()

    def store(self, path: str) -> Store:
        if path not in self.stores:
            store = Store(path)
            store.refresh()
            self.stores.setdefault(path, store)
        return self.stores[path]
