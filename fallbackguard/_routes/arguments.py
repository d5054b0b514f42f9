"""A call's arguments on the CPU, and what the rerun did to them."""

import contextlib
import functools
from typing import Any, Dict, List, NamedTuple, Tuple

import torch

from .._compat.autograd import Node, nodes_under
from .._compat.devices import CPU, is_accelerator
from .._compat.tensors import (
    count_hooks,
    identity_of,
    is_plain_memory,
    keeps_grad,
    memory_of,
    shape,
    version,
)
from .._cuda import copies
from .._cuda.slices import extent
from .._model import containers
from .._model.calls import Call
from .._model.containers import Entries
from .._model.errors import Obstacle
from .._model.ops import Args, Kwargs
from .._state.thread import Rerun


def geometry(tensor: torch.Tensor) -> object:
    """A value that changes when the tensor is reshaped in place."""
    return (tensor.shape, tensor.stride()) if is_plain_memory(tensor) else shape(tensor)


def size_in_bytes(tensor: torch.Tensor) -> int:
    count = extent(tensor) if is_plain_memory(tensor) else tensor.numel()
    return count * tensor.element_size()


def take_class(copy: torch.Tensor, source: torch.Tensor) -> None:
    """Make the copy of a parameter a parameter too."""
    if issubclass(type(source), torch.nn.Parameter) and type(copy) is torch.Tensor:
        copy.__class__ = type(source)


class HostCopy:
    """A tensor, its copy on the CPU, and how the copy looked before the rerun."""

    def __init__(self, original: torch.Tensor, host: torch.Tensor, by_value: bool) -> None:
        self.original, self.host = original, host
        self.memory = memory_of(host)
        self._version, self._history = version(host), host.grad_fn
        self._geometry = geometry(host)
        self._is_compact = is_plain_memory(host) and host.stride() != original.stride()
        self._contents = copies.contents(host) if by_value else None
        # Sparse tensors have no bytes to compare, and inference tensors no version.
        self._cannot_tell = by_value and self._contents is None and self._version is None

    @property
    def counted_writes(self) -> int:
        """The changes that the version counter shows."""
        return (version(self.host) or 0) - (self._version or 0)

    @property
    def has_new_history(self) -> bool:
        return self.host.grad_fn is not self._history

    @property
    def is_reshaped(self) -> bool:
        return geometry(self.host) != self._geometry

    @property
    def changed(self) -> bool:
        if self.counted_writes or self.is_reshaped or self._cannot_tell:
            return True
        return self._contents is not None and copies.contents(self.host) != self._contents

    def values_before(self) -> torch.Tensor:
        """What a copy that was noted `by_value` held before the rerun."""
        return copies.with_contents(self.host, self._contents or b"")

    def write_back(self) -> None:
        """Do to the original what the rerun did to the copy."""
        original, host = self.original, self.host
        if self.is_reshaped and is_plain_memory(host):
            with torch.set_grad_enabled(self.has_new_history):
                if memory_of(host) != self.memory and not self.counted_writes:  # `.data = ...`
                    original.data = copies.copy_to([host.detach()], original.device)[0]
                    return
                if self._is_compact:
                    raise Obstacle("it reshapes a thin slice in place: pass it a clone")
                copies.take_layout(original, host)
        if self.has_new_history:
            copies.overwrite(original, host)
        elif self.counted_writes or self._version is None:
            with torch.no_grad():
                copies.overwrite(original, host)
        else:  # Batch norm leaves the version alone, and its backward counts on that.
            copies.overwrite(original.data, host.detach())


class Edit(NamedTuple):
    """A change that the rerun made to a container, or to a tensor's attributes or `.grad`."""

    original: Any
    before: Entries
    after: Entries


class HostArguments:
    """A call's `args` and `kwargs` as the rerun gets them, with every tensor on the CPU."""

    def __init__(self, call: Call, rerun: Rerun) -> None:
        self.call = call
        # The user's code can reach and change more than an op of torch's can.
        self._is_users = call.op.runs_users_code
        reached = [value for value, _ in containers.walk((call.args, call.kwargs), self._is_users)]
        tensors = [value for value in reached if isinstance(value, torch.Tensor)]
        moving = [tensor for tensor in tensors if is_accelerator(tensor.device)]
        staying = [tensor for tensor in tensors if not is_accelerator(tensor.device)]
        rerun.on_host.update({identity_of(tensor): tensor for tensor in staying})
        may_write = call.op.may_write(call.kwargs)
        hosts = self._copy_to_host(moving, may_write)
        self.bytes_moved = sum(map(size_in_bytes, hosts))

        # By id, the caller's object for each one that the rerun is given.
        self.originals: Dict[int, Any] = {}
        self.args, self.kwargs = self._replace(reached, moving, hosts)
        self.copies = [HostCopy(*pair, by_value=may_write) for pair in zip(moving, hosts)]

        self._shared: List[HostCopy] = []  # The rerun is given these CPU tensors themselves.
        self._containers: List[Tuple[object, Entries]] = []
        if self._is_users:
            self._shared = [HostCopy(tensor, tensor, may_write) for tensor in staying]
            self._note_objects(reached)
            rerun.before_backward = functools.partial(_require_independent, hosts)
        self._hooks = self._count_hooks()

    def _copy_to_host(self, tensors: List[torch.Tensor], may_write: bool) -> List[torch.Tensor]:
        if len({tensor.device for tensor in tensors}) > 1:
            raise Obstacle("its tensors are on several devices")
        compacts = not self.call.op.facts.reads_between_elements
        with torch.enable_grad() if self._is_users else contextlib.ExitStack():
            return copies.copy_to(tensors, CPU, compacts=compacts, must_share=may_write)

    def _replace(
        self,
        reached: List[Any],
        moving: List[torch.Tensor],
        hosts: List[torch.Tensor],
    ) -> Tuple[Args, Kwargs]:
        """The arguments, with the host copies and the CPU put in their places."""
        call = self.call
        devices = [v for v in reached if isinstance(v, torch.device) and is_accelerator(v)]
        replacements: Dict[int, Any] = dict.fromkeys(map(id, devices), CPU)
        replacements.update(zip(map(id, moving), hosts))
        # The user's code also sees each tensor's class, attributes and `.grad`.
        extras = [containers.entries(tensor) or [] for tensor in moving if self._is_users]
        outward = containers.Replacer((call.args, call.kwargs, extras), replacements)
        args, kwargs = outward(call.args), dict(outward(call.kwargs))
        if kwargs.get("device") is not None and call.device is not None:
            kwargs["device"] = CPU
        if call.op.qualified == "aten::to":  # Given "cuda", it could convert with a kernel.
            args = tuple(CPU if isinstance(arg, str) else arg for arg in args)
        for original, host, held in zip(moving, hosts, extras):
            take_class(host, original)
            if host.requires_grad and keeps_grad(original):
                host.retain_grad()
            containers.rewrite(host, [], outward.all_of(held))

        self.originals.update(
            {id(replacements[id(v)]): v for v in reached if id(v) in replacements}
        )
        self.originals.pop(id(CPU), None)
        self.originals.update(outward.originals)
        return args, kwargs

    def _note_objects(self, reached: List[Any]) -> None:
        """Note what each object among the arguments holds, to see later what the rerun changed."""
        for value, held in containers.walk((*self.args, *self.kwargs.values()), into_tensors=True):
            if held is not None:
                self._containers.append((value, held))
        for value in reached:
            if isinstance(value, torch.nn.Module):  # It stays, but what is stored on it must move.
                self._containers.append((vars(value), list(vars(value).items())))
        for value, _ in self._containers:
            self.originals.setdefault(id(value), value)

    def _count_hooks(self) -> int:
        return sum(count_hooks(copy.host) for copy in self.copies if self._is_users)

    def changed_tensors(self) -> List[HostCopy]:
        if self._count_hooks() != self._hooks:
            raise Obstacle("it registers a hook on an argument: do that before the call")
        every = self.copies + self._shared
        return [copy for copy in every if copy.changed]

    def edits(self) -> List[Edit]:
        found = []
        for value, before in self._containers:
            after = containers.entries(value) or []
            if not containers.is_same(before, after):
                found.append(Edit(self.originals[id(value)], before, after))
        return found

    def untouched(self) -> bool:
        """Whether the rerun has changed nothing so far."""
        return not self.changed_tensors() and not self.edits()

    def pass_on_requires_grad(self) -> bool:
        """Whether the rerun made an argument need a gradient. The original then needs one too."""
        copied = self.copies if self._is_users else []
        turned = [c for c in copied if c.host.requires_grad and c.host.is_leaf]
        turned = [copy for copy in turned if not copy.original.requires_grad]
        if turned and not self.untouched():
            raise Obstacle("it sets an argument's requires_grad: do that before the call")
        for copy in turned:
            copy.original.requires_grad_()
        return bool(turned)


def _require_independent(hosts: List[torch.Tensor]) -> None:
    """Raise if one original was computed from another. Autograd cannot know that of the copies."""
    tied: List[Node] = [host.grad_fn for host in hosts if host.grad_fn]
    sources = {node.next_functions[0][0] for node in tied if node.next_functions} - {None}
    earlier = [node for source in sources for node, _ in source.next_functions]
    if len(sources) > 1 and not sources.isdisjoint(nodes_under(earlier)):
        raise Obstacle("it takes a gradient, and one argument is computed from another")
