"""One call's round trip: arguments to the CPU, changes and results back."""

from typing import Any, Dict, List, Optional, Set, Tuple

import torch

from .. import _compat
from .._compat import CPU
from .._cuda import copies as _copies
from .._model import containers as _containers
from .._model.containers import Entries
from .._model.errors import FallbackError
from .._model.ops import Args, Call, Kwargs


def geometry(tensor: torch.Tensor) -> Any:
    return (
        (tensor.shape, tensor.stride())
        if _compat.is_plain_memory(tensor)
        else _compat.shape(tensor)
    )


def _bytes(tensor: torch.Tensor) -> int:
    plain = _compat.is_plain_memory(tensor)
    return (_copies.extent(tensor) if plain else tensor.numel()) * tensor.element_size()


def _storage(tensor: torch.Tensor) -> Optional[int]:
    plain = _compat.is_plain_memory(tensor) and tensor.numel()
    return _compat.storage_key(tensor) if plain else None


class Passenger:
    """A device tensor, its copy on the CPU, and how the copy looked before the op ran."""

    def __init__(self, original: torch.Tensor, host: torch.Tensor, by_value: bool) -> None:
        self.original, self.host = original, host
        self._version, self._history = _compat.version(host), host.grad_fn
        self._geometry = geometry(host)
        self._contents = _copies.contents(host) if by_value else None
        # Sparse tensors have no bytes to compare, and inference tensors no version.
        self._blind = by_value and self._contents is None and self._version is None

    @property
    def counted(self) -> bool:
        """Whether the op changed it in a way that the version counter shows."""
        return _compat.version(self.host) != self._version

    @property
    def reshaped(self) -> bool:
        return geometry(self.host) != self._geometry

    @property
    def rebased(self) -> bool:
        return self.host.grad_fn is not self._history

    @property
    def changed(self) -> bool:
        if self.counted or self.reshaped or self._blind:
            return True
        return self._contents is not None and _copies.contents(self.host) != self._contents

    def write_back(self) -> None:
        original, host = self.original, self.host
        if self.reshaped and _compat.is_plain_memory(host):
            original.resize_(_copies.extent(host)).as_strided_(host.shape, host.stride())
        if self.rebased:
            _copies.overwrite(original, host)
        elif self.counted or self._version is None:
            with torch.no_grad():
                _copies.overwrite(original, host)
        else:  # Batch norm leaves the version alone, and its backward counts on that.
            _copies.overwrite(original.data, host.detach())


class Trip:
    def __init__(self, call: Call, args: Args, kwargs: Kwargs, by_value: bool) -> None:
        self._call = call
        originals = [t for t in call.tensors if _compat.is_accelerator(t.device)]
        if len({tensor.device for tensor in originals}) > 1:
            raise FallbackError("its tensors are on several devices")
        hosts = _copies.copy_to(originals, CPU)
        self.passengers = [Passenger(*pair, by_value) for pair in zip(originals, hosts)]
        self.bytes_moved = sum(map(_bytes, hosts))

        outward = _containers.Rebuilder(self._to_host, dict(zip(map(id, originals), hosts)))
        self.args, self.kwargs = outward(args), {name: outward(kwargs[name]) for name in kwargs}
        self._containers = outward.copies
        if kwargs.get("device") is not None and call.device is not None:
            self.kwargs["device"] = CPU

    @staticmethod
    def _to_host(value: Any) -> Any:
        return CPU if isinstance(value, torch.device) and _compat.is_accelerator(value) else value

    def changed_containers(self) -> List[Tuple[Any, Entries, Entries]]:
        """(original, entries before, entries after) for each container that the op changed."""
        changed = []
        for original, twin, before in self._containers:
            after = _containers.entries(twin) or []
            same = len(after) == len(before) and all(
                old[0] == new[0] and old[1] is new[1] for old, new in zip(before, after)
            )
            if not same:
                changed.append((original, before, after))
        return changed

    def untouched(self) -> bool:
        return not any(p.changed for p in self.passengers) and not self.changed_containers()

    def require_separate_histories(self, changed: List[Passenger]) -> None:
        """Overlapping copies share values, but autograd does not know that they do."""
        storages = [_storage(passenger.host) for passenger in self.passengers]
        for passenger in changed:
            storage = _storage(passenger.host)
            if passenger.rebased and storage and storages.count(storage) > 1:
                raise FallbackError(
                    "it writes to one of two overlapping tensors that need gradients"
                )

    def home(self, result: Any, changed: List[Passenger], kept: List[torch.Tensor]) -> Any:
        """Write the changes back, and return the result as the device would have given it.

        `kept` are results that belong on the CPU.
        """
        self._check_overlaps(changed)
        for passenger in changed:
            passenger.write_back()
            self.bytes_moved += _bytes(passenger.host)

        known: Dict[int, Any] = {id(p.host): p.original for p in self.passengers}
        edits = self.changed_containers()
        stay = kept + [t for t in self._call.tensors if not _compat.is_accelerator(t.device)]
        staying = set(map(id, stay))
        news = [
            tensor
            for tensor in _containers.tensors((result, [after for _, _, after in edits]))
            if id(tensor) not in known and id(tensor) not in staying and tensor.device == CPU
        ]
        known.update(self._bring(news, set(map(_storage, stay)) - {None}))
        known.update((id(twin), original) for original, twin, _ in self._containers)
        inward = _containers.Rebuilder(lambda leaf: leaf, known)
        for original, _, after in edits:
            _containers.refill(original, [(key, inward(item)) for key, item in after])
        return inward(result)

    def _check_overlaps(self, changed: List[Passenger]) -> None:
        if not changed:
            return
        dtypes: Dict[Any, Set[Any]] = {}
        for passenger in self.passengers:
            dtypes.setdefault(_storage(passenger.original), set()).add(passenger.original.dtype)
        dtypes.pop(None, None)
        if any(len(dtypes.get(_storage(p.original), ())) > 1 for p in changed):
            raise FallbackError("it writes to memory that its arguments view as different dtypes")

    def _bring(self, news: List[torch.Tensor], staying: Set[Any]) -> Dict[int, torch.Tensor]:
        """The device's version of each new tensor, aliased as it is on the CPU."""
        target = self._call.target
        if target is None:
            return {}
        inputs: Dict[Any, List[Passenger]] = {}
        for passenger in self.passengers:
            inputs.setdefault(_storage(passenger.host), []).append(passenger)
        brought: Dict[int, torch.Tensor] = {}
        siblings: Dict[Any, List[torch.Tensor]] = {}
        for tensor in news:
            storage = _storage(tensor)
            if storage in staying:
                continue
            owners = inputs.get(storage, []) if storage else []
            owner = next(
                (p for p in owners if p.host is tensor._base), owners[0] if owners else None
            )
            if owner and owner.host.dtype == tensor.dtype:
                brought[id(tensor)] = _view_like(tensor, owner.host, owner.original)
            else:
                root = tensor._base if tensor._base is not None and storage else tensor
                siblings.setdefault(id(root), []).append(tensor)
        if not _compat.is_accelerator(target):
            return brought

        # Views of one new tensor travel as that tensor, so that they stay views of each other.
        loads: List[Tuple[torch.Tensor, List[torch.Tensor]]] = []
        for group in siblings.values():
            root = group[0] if group[0]._base is None else group[0]._base
            if len(group) > 1 and all(tensor.dtype == root.dtype for tensor in group):
                loads.append((root, group))
            else:
                loads.extend((tensor, [tensor]) for tensor in group)
        for (root, group), copy in zip(loads, _copies.copy_to([root for root, _ in loads], target)):
            self.bytes_moved += _bytes(root)
            for tensor in group:
                brought[id(tensor)] = copy if tensor is root else _view_like(tensor, root, copy)
        return brought


def _view_like(view: torch.Tensor, base: torch.Tensor, new_base: torch.Tensor) -> torch.Tensor:
    """The view of `new_base` that `view` is of `base`."""
    offset = view.storage_offset() - base.storage_offset() + new_base.storage_offset()
    source = new_base if view.requires_grad or not base.requires_grad else new_base.detach()
    mine, theirs = _compat.lazy_signs(view), _compat.lazy_signs(base)
    window = source.as_strided(view.shape, view.stride(), offset)
    return _copies.signed(window, (mine[0] != theirs[0], mine[1] != theirs[1]))
