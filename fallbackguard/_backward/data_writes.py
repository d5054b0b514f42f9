"""Writes through `Tensor.data`, which no version counter shows, on a torch that isolates its ops.

A healthy backward step uses what the forward pass worked out, such as a softmax's result. A
recomputed one uses the input as it is by then, so it must know whether that has changed.
"""

import weakref
from typing import Any, List, MutableMapping, Optional

import torch

from .._compat import dispatch
from .._compat.tensors import is_subclass, memory_of, version
from .._intercept.attribute import Attribute

_MOST_KEPT = 8


class DataWrites:
    """Counts the writes to one storage. Each result of `.data` has a version counter of its own."""

    def __init__(self) -> None:
        self._earlier = 0
        self._handed_out: List[torch.Tensor] = []

    def add(self, data: torch.Tensor) -> None:
        self._handed_out.append(data)
        if len(self._handed_out) > _MOST_KEPT:
            self._earlier += version(self._handed_out.pop(0)) or 0

    def count(self) -> int:
        return self._earlier + sum(version(data) or 0 for data in self._handed_out)


_by_storage: MutableMapping[Optional[int], DataWrites] = weakref.WeakValueDictionary()


def watch(tensor: torch.Tensor) -> DataWrites:
    """Count the writes to this tensor's storage, for as long as the result is alive."""
    return _by_storage.setdefault(memory_of(tensor), DataWrites())


def _watched(native: Any) -> property:
    def get(tensor: torch.Tensor) -> Any:
        data = native.__get__(tensor)
        if _by_storage and not is_subclass(tensor):
            memory = memory_of(data)
            writes = None if memory is None else _by_storage.get(memory)
            if writes is not None:
                writes.add(data)
        return data

    return property(get, native.__set__)


def patches() -> List[Attribute]:
    return [] if dispatch.has_modes else [Attribute(torch.Tensor, "data", _watched)]
