"""Putting patches in place, and taking them out again."""

from typing import Any, Callable, Dict, List, Tuple

from .._state import process as _state

_ABSENT = object()


class Patches:
    """Replacements that are in place while anybody holds them.

    A place that somebody else has patched since we found it is left alone, going in and going out.
    """

    def __init__(self, find: Callable[["Patches"], None]) -> None:
        self._find = find  # Adds the places that are new since its last call.
        self._entries: List[Tuple[Dict[Any, Any], Any, Any, Any]] = []
        self._attributes: List[Tuple[type, str, Any, Any]] = []
        self.after_change: Callable[[], None] = lambda: None
        self.holders = 0

    def entry(self, namespace: Dict[Any, Any], key: Any, patch: Any) -> None:
        self._entries.append((namespace, key, namespace.get(key, _ABSENT), patch))

    def attribute(self, owner: type, name: str, patch: Any) -> None:
        self._attributes.append((owner, name, vars(owner).get(name, _ABSENT), patch))

    def acquire(self) -> None:
        with _state.lock:
            placed = (len(self._entries), len(self._attributes)) if self.holders else (0, 0)
            self.holders += 1  # First: collecting a guard can call `release` at any moment.
            try:
                self._find(self)
            except BaseException:
                self.release()
                raise
            for namespace, key, original, patch in self._entries[placed[0] :]:
                if namespace.get(key, _ABSENT) is original:
                    namespace[key] = patch
            attributes = self._attributes[placed[1] :]
            for owner, name, original, patch in attributes:
                if owner.__dict__.get(name, _ABSENT) is original:
                    setattr(owner, name, patch)
            if attributes:
                self.after_change()

    def release(self) -> None:
        with _state.lock:
            self.holders -= 1
            if self.holders:
                return
            for namespace, key, original, patch in self._entries:
                if namespace.get(key) is patch:
                    if original is _ABSENT:
                        del namespace[key]
                    else:
                        namespace[key] = original
            for owner, name, original, patch in self._attributes:
                if owner.__dict__.get(name) is patch:
                    if original is _ABSENT:
                        delattr(owner, name)
                    else:
                        setattr(owner, name, original)
            self.after_change()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: Any) -> None:
        self.release()


def once(find: Callable[[Patches], None]) -> Callable[[Patches], None]:
    pending = [find]

    def first_time(patches: Patches) -> None:
        if pending:
            pending.pop()(patches)

    return first_time
