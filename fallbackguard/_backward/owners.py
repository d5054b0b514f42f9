"""Backward passes, and which guard each of their nodes belongs to."""

import bisect
import itertools
import weakref
from typing import Dict, Iterable, List, Optional, Set

from .._compat import autograd
from .._compat.autograd import Node, Request
from .._core.thread import Guard, thread

_KEY = "fallbackguard"  # In a node's metadata: the owners, for the calls whose result it made.
_NEAREST_NODES = 50
_order = itertools.count()


class NodeOwner:
    """One guarded call, as the owner of the autograd nodes that it made.

    The nodes of the call's results keep the owner alive. Each thread numbers its own nodes from 0,
    so `numbers` says something only about nodes that are known to be of the call's thread.
    """

    def __init__(self, guard: Guard, numbers: range, result_nodes: Iterable[Node]) -> None:
        self.guard = guard
        self.numbers = numbers
        self.thread = thread.identity
        self.order = next(_order)  # An inner call ends before the outer one.
        for node in result_nodes:
            node.metadata.setdefault(_KEY, []).append(self)

    def may_own(self, node: Node) -> bool:
        return not autograd.numbers_nodes or autograd.number_of(node) in self.numbers


class RecentCall:
    """Keeps the owner of one of a guard's latest calls alive, while the guard holds this."""

    def __init__(self, owner: NodeOwner) -> None:
        self.owner = owner


class NodeOwners:
    """The node owners that are alive. Any thread, and the garbage collector, may change them.

    A loop that adds up its losses keeps every step's owner alive, so nothing here goes through all.
    """

    def __init__(self) -> None:
        self._alive: Dict["weakref.ref[NodeOwner]", None] = {}
        self._recent: Dict["weakref.ref[RecentCall]", None] = {}
        self.backward_names: Set[str] = set()  # Of every guard that has owned nodes.

    def add(self, owner: NodeOwner) -> None:
        self._alive[weakref.ref(owner, self._alive.pop)] = None
        if owner.guard.backward_name is not None:
            self.backward_names.add(owner.guard.backward_name.name)

    def as_recent(self, owner: NodeOwner) -> RecentCall:
        recent = RecentCall(owner)
        self._recent[weakref.ref(recent, self._recent.pop)] = None
        return recent

    def recent(self) -> List[NodeOwner]:
        calls = [reference() for reference in list(self._recent)]
        return [call.owner for call in calls if call is not None]

    def __bool__(self) -> bool:
        return bool(self._alive)


node_owners = NodeOwners()


class BackwardPass:
    """One running call of autograd's engine."""

    def __init__(self, request: Request, where: str) -> None:
        self.request = request
        self.where = where  # The user's line that began it.
        self.guard: Optional[Guard] = None  # The guard that the pass was begun inside, if any.
        self.is_guarded = False  # A scope or a guard covers some of the pass.
        self._thread = thread.identity
        self._owners: Optional[Dict[Node, Guard]] = None

    def nodes(self) -> Iterable[Node]:
        return autograd.nodes_under(autograd.root_nodes(self.request.roots))

    def has_owned_nodes(self) -> bool:
        """Return whether a guard owns any node. A guarded result is usually near the loss."""
        if not autograd.numbers_nodes:  # A node that left through a hook could not be told.
            return True
        nearest = itertools.islice(self.nodes(), _NEAREST_NODES)
        return any(_KEY in node.metadata for node in nearest) or bool(self.owners())

    def owner_of_running_node(self) -> Optional[Guard]:
        """Return the guard of the node that this thread is running, if that is of this pass."""
        node = autograd.running_node() if node_owners else None
        return None if node is None else self.owners().get(node)

    def owners(self) -> Dict[Node, Guard]:
        """Return the innermost guard of each node that has one. The map is built on first use."""
        if self._owners is None:
            nodes = list(self.nodes())
            owners = _owners_under_results(nodes)
            if autograd.numbers_nodes:
                unowned = [node for node in nodes if node not in owners]
                in_graph = [owner for node in nodes for owner in node.metadata.get(_KEY, ())]
                owners.update(self._owners_by_number(unowned, {*in_graph, *node_owners.recent()}))
            self._owners = owners
        return self._owners

    def _owners_by_number(self, nodes: List[Node], candidates: Set[NodeOwner]) -> Dict[Node, Guard]:
        """Find the guards of nodes that left a call other than by its result, as through a hook."""
        nodes = sorted(nodes, key=autograd.number_of)
        numbers = list(map(autograd.number_of, nodes))
        ours = [owner for owner in candidates if owner.thread is self._thread]
        owners: Dict[Node, Guard] = {}
        for owner in sorted(ours, key=lambda owner: owner.order):
            first = bisect.bisect_left(numbers, owner.numbers.start)
            for node in nodes[first : bisect.bisect_left(numbers, owner.numbers.stop)]:
                owners.setdefault(node, owner.guard)
        return owners


def _owners_under_results(nodes: List[Node]) -> Dict[Node, Guard]:
    """Return the guards of the nodes that guarded calls' results lead to, on whichever thread."""
    results: Dict[NodeOwner, List[Node]] = {}
    for node in nodes:
        for owner in node.metadata.get(_KEY, ()):
            results.setdefault(owner, []).append(node)
    owners: Dict[Node, Guard] = {}
    for owner in sorted(results, key=lambda owner: owner.order):
        for node in _made_by(owner, results[owner]):
            owners.setdefault(node, owner.guard)
    return owners


def _made_by(owner: NodeOwner, result_nodes: List[Node]) -> Iterable[Node]:
    """Find the nodes from a call's results back to its inputs, where numbers leave its range."""
    stack = list(filter(owner.may_own, result_nodes))
    made = set(stack)
    while stack:
        node = stack.pop()
        for earlier, _ in node.next_functions:
            if earlier is None or earlier in made or not owner.may_own(earlier):
                continue
            if not _share_a_number(node, earlier):
                made.add(earlier)
                stack.append(earlier)
    return made


def _share_a_number(one: Node, other: Node) -> bool:
    """Return whether two nodes have one number, which shows that they are of different threads."""
    return autograd.numbers_nodes and autograd.number_of(one) == autograd.number_of(other)
