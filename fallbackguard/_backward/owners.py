"""Backward passes, and which guard each of their nodes belongs to."""

import bisect
import itertools
import weakref
from typing import Dict, Iterable, List, Optional, Set

from .._compat import autograd
from .._compat.autograd import Node, Request
from .._core.thread import Guard, thread

_KEY = "fallbackguard"  # In a node's metadata: the claims of the calls whose result it made.
_NEAREST_NODES = 50
_order = itertools.count()


class NodeOwner:
    """The autograd nodes that one guarded call made.

    The nodes of the call's results keep the claim alive. Each thread numbers its own nodes from 0,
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
    """What a guard holds for one of its latest calls."""

    def __init__(self, claim: NodeOwner) -> None:
        self.claim = claim


class NodeOwners:
    """The claims that are alive. Any thread, and the garbage collector, may change this.

    A loop that adds up its losses keeps every step's claim alive, so nothing here goes through all.
    """

    def __init__(self) -> None:
        self._alive: Dict["weakref.ref[NodeOwner]", None] = {}
        self._recent: Dict["weakref.ref[RecentCall]", None] = {}
        self.backward_names: Set[str] = set()  # Those of every guard that has made a claim.

    def add(self, claim: NodeOwner) -> None:
        self._alive[weakref.ref(claim, self._alive.pop)] = None
        if claim.guard.backward_name is not None:
            self.backward_names.add(claim.guard.backward_name.name)

    def as_recent(self, claim: NodeOwner) -> RecentCall:
        recent = RecentCall(claim)
        self._recent[weakref.ref(recent, self._recent.pop)] = None
        return recent

    def recent(self) -> List[NodeOwner]:
        held = [reference() for reference in list(self._recent)]
        return [each.claim for each in held if each is not None]

    def __bool__(self) -> bool:
        return bool(self._alive)


node_owners = NodeOwners()


class BackwardPass:
    """One running call of autograd's engine."""

    def __init__(self, request: Request, where: str) -> None:
        self.request = request
        self.where = where  # The user's line that began it.
        self.guard: Optional[Guard] = None  # The one that it was begun inside, if any.
        self.is_guarded = False  # A scope or a guard covers some of it.
        self._thread = thread.identity
        self._owners: Optional[Dict[Node, Guard]] = None

    def nodes(self) -> Iterable[Node]:
        return autograd.nodes_under(autograd.root_nodes(self.request.roots))

    def has_owned_nodes(self) -> bool:
        """Whether a guard covers any node. A guarded model's result is usually near the loss."""
        if not autograd.numbers_nodes:  # A node that left through a hook could not be told.
            return True
        nearest = itertools.islice(self.nodes(), _NEAREST_NODES)
        return any(_KEY in node.metadata for node in nearest) or bool(self.owners())

    def owner_of_running_node(self) -> Optional[Guard]:
        """The guard of the node that this thread is running, if the node is one of this pass's."""
        node = autograd.running_node() if node_owners else None
        return None if node is None else self.owners().get(node)

    def owners(self) -> Dict[Node, Guard]:
        """The innermost guard of each node that has one. The map is built when first needed."""
        if self._owners is None:
            nodes = list(self.nodes())
            owners = _owners_under_results(nodes)
            if autograd.numbers_nodes:
                unowned = [node for node in nodes if node not in owners]
                in_graph = [claim for node in nodes for claim in node.metadata.get(_KEY, ())]
                owners.update(self._owners_by_number(unowned, {*in_graph, *node_owners.recent()}))
            self._owners = owners
        return self._owners

    def _owners_by_number(self, nodes: List[Node], candidates: Set[NodeOwner]) -> Dict[Node, Guard]:
        """The guards of nodes that left a call other than by its result, as through a hook."""
        nodes = sorted(nodes, key=autograd.number_of)
        numbers = list(map(autograd.number_of, nodes))
        ours = [claim for claim in candidates if claim.thread is self._thread]
        owners: Dict[Node, Guard] = {}
        for claim in sorted(ours, key=lambda claim: claim.order):
            first = bisect.bisect_left(numbers, claim.numbers.start)
            for node in nodes[first : bisect.bisect_left(numbers, claim.numbers.stop)]:
                owners.setdefault(node, claim.guard)
        return owners


def _owners_under_results(nodes: List[Node]) -> Dict[Node, Guard]:
    """The guards of the nodes that guarded calls' results lead to, on whichever thread."""
    results: Dict[NodeOwner, List[Node]] = {}
    for node in nodes:
        for claim in node.metadata.get(_KEY, ()):
            results.setdefault(claim, []).append(node)
    owners: Dict[Node, Guard] = {}
    for claim in sorted(results, key=lambda claim: claim.order):
        for node in _made_by(claim, results[claim]):
            owners.setdefault(node, claim.guard)
    return owners


def _made_by(claim: NodeOwner, result_nodes: List[Node]) -> Iterable[Node]:
    """The nodes from a call's results back to its inputs, where their numbers leave its range."""
    stack = list(filter(claim.may_own, result_nodes))
    made = set(stack)
    while stack:
        node = stack.pop()
        for earlier, _ in node.next_functions:
            if earlier is None or earlier in made or not claim.may_own(earlier):
                continue
            if not _share_a_number(node, earlier):
                made.add(earlier)
                stack.append(earlier)
    return made


def _share_a_number(one: Node, other: Node) -> bool:
    """Whether two nodes have one number, which shows that they are of different threads."""
    return autograd.numbers_nodes and autograd.number_of(one) == autograd.number_of(other)
