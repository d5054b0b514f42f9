"""Finding and replacing tensors inside arguments and results, in time linear in their size."""

import collections
import copy
import sys
import types
from typing import Any, Callable, Dict, List, Optional, Tuple

import torch

from .errors import FallbackError

MAX_DEPTH = 100
Entries = List[Tuple[Any, Any]]

_ATOMS = frozenset([int, float, bool, str, bytes, type(None), slice, torch.Size, torch.dtype])
_SEQUENCES = (list, collections.deque)
_NOT_DATA = (torch.Tensor, torch.nn.Module, type, types.ModuleType, torch._C._FunctionBase)


def _is_graph(value: Any) -> bool:
    """PyG 2's Data, Batch and HeteroData. They keep their fields in stores."""
    module = sys.modules.get("torch_geometric.data.data")
    return isinstance(value, getattr(module, "BaseData", ()))


def _is_record(value: Any) -> bool:
    """A dataclass, or any plain object that has a tensor as an attribute."""
    if isinstance(value, (types.SimpleNamespace, collections.UserDict, collections.UserList)):
        return True
    if isinstance(value, _NOT_DATA):
        return False
    if hasattr(type(value), "__dataclass_fields__"):
        return True
    if isinstance(value, types.FunctionType) or hasattr(type(value), "__del__"):
        return False
    try:  # Not getattr: a __getattr__ of the object's own may do anything.
        fields = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return False
    return any(isinstance(field, torch.Tensor) for field in fields.values())


def entries(value: Any) -> Optional[Entries]:
    """A container's (key, item) pairs, or None for anything else."""
    if type(value) in _ATOMS:
        return None
    if isinstance(value, (tuple, *_SEQUENCES)):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    if _is_graph(value):
        stores = enumerate(value.stores)
        return [((index, key), item) for index, store in stores for key, item in store.items()]
    if not _is_record(value):
        return None
    if hasattr(value, "__dict__"):
        return list(vars(value).items())
    return [(name, getattr(value, name)) for name in value.__dataclass_fields__]


def refill(container: Any, items: Entries) -> None:
    """Make a mutable container hold exactly these entries."""
    if isinstance(container, _SEQUENCES):
        container.clear()
        container.extend(item for _, item in items)
    elif _is_graph(container):
        stores = container.stores
        for store in stores:
            for key in list(store.keys()):
                del store[key]
        for (index, key), item in items:
            stores[index][key] = item
    elif isinstance(container, dict) or hasattr(container, "__dict__"):
        mapping = container if isinstance(container, dict) else vars(container)
        for key in set(mapping).difference(key for key, _ in items):
            del mapping[key]
        for key, item in items:
            mapping[key] = item
    else:
        for name, item in items:
            object.__setattr__(container, name, item)


def tensors(root: Any) -> List[torch.Tensor]:
    """Each tensor inside `root`, once, in order."""
    found, seen, stack = [], {}, [root]
    while stack:
        value = stack.pop()
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (tuple, list):
            stack.extend(reversed(value))
        else:
            stack.extend(item for _, item in reversed(entries(value) or []))
    return found


class Rebuilder:
    """Copies containers with their leaves replaced. Sharing and cycles are kept."""

    def __init__(self, leaf: Callable[[Any], Any], known: Optional[Dict[int, Any]] = None) -> None:
        self._leaf = leaf
        self._done: Dict[int, Any] = dict(known or {})
        self.copies: List[Tuple[Any, Any, Entries]] = []  # (original, copy, the copy's entries)

    def __call__(self, value: Any, depth: int = 0) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) in self._done:
            return self._done[id(value)]
        items = None if isinstance(value, torch.Tensor) else entries(value)
        if items is None:
            return self._leaf(value)
        if depth > MAX_DEPTH:
            raise FallbackError(f"the containers are nested more than {MAX_DEPTH} deep")
        if isinstance(value, tuple):
            parts = [self(item, depth + 1) for _, item in items]
            # A cycle through a list may have rebuilt this tuple meanwhile.
            return self._done.setdefault(id(value), _tuple_like(value, parts))
        twin = self._done[id(value)] = copy.copy(value)
        items = [(key, self(item, depth + 1)) for key, item in items]
        refill(twin, items)
        self.copies.append((value, twin, items))
        return twin


def _tuple_like(model: Any, parts: List[Any]) -> Any:
    if hasattr(model, "n_sequence_fields"):  # torch.return_types.
        return type(model)(parts)
    return tuple.__new__(type(model), parts)


def replaced(root: Any, replacements: Dict[int, Any]) -> Any:
    """A copy of `root`, in which the objects with these ids are replaced."""
    return Rebuilder(lambda leaf: leaf, replacements)(root)
