"""Finding the tensors that an object holds where `containers` cannot replace them."""

import builtins
import collections
import gc
import types
import weakref
from typing import Any, List, Optional

import torch

from .._compat.probes import probe
from . import containers
from .containers import ATOMS, Entries

# A search ends after this many objects, since one object can lead to much of the heap.
_MOST_OBJECTS = 10_000
_FUTURE: Any = probe("futures.Future", ())
_NAMESPACES = (type, types.ModuleType, types.CodeType, types.TracebackType)
# The objects of these packages belong to the whole process, and carry no call's results.
_SHARED = frozenset("enum fallbackguard logging loguru pathlib tqdm unittest _pytest".split())


def _referents(value: Any) -> List[Any]:
    """The objects that `value` holds, without those that it shares with its Python module."""
    if isinstance(value, _NAMESPACES) or containers.package_of(value) in _SHARED:
        return []
    if type(value) is dict and ("__builtins__" in value or value is vars(builtins)):
        return []
    if isinstance(value, weakref.ref):
        return [value()]
    if containers.is_numpy_array(value):
        return [value.tolist()] if value.dtype.hasobject else []
    if isinstance(value, _FUTURE):  # It keeps its value in C++.
        return [value.value()] if value.done() else []
    return gc.get_referents(value)


def _beside_entries(value: Any, entries: Entries) -> List[Any]:
    """What an object holds apart from its entries, as a `partial` holds its arguments."""
    if type(value) in (list, tuple) or containers.is_graph(value):
        return []
    reachable = {id(item) for _, item in entries}
    reachable.add(id(containers.fields_of(value)))
    return [item for item in _referents(value) if id(item) not in reachable]


def tensors_in(value: Any, entries: Optional[Entries]) -> List[torch.Tensor]:
    """The tensors that `value` holds other than in `entries`, which `containers.entries` gave."""
    if entries is None:
        queue = collections.deque(_referents(value))
    else:
        queue = collections.deque(_beside_entries(value, entries))
    seen, found = {id(value): value}, []
    while queue and len(seen) < _MOST_OBJECTS:
        item = queue.popleft()
        if type(item) in ATOMS or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            found.append(item)
        else:
            queue.extend(_referents(item))
    return found
