"""Whether a script changes what outlives its call, so that it could not be run a second time."""

from typing import Any, Iterator, Set

from .._compat.script import Graph, GraphNode
from .._model import facts


def _outlives(value: Any, arguments: Set[int]) -> bool:
    """Whether a value is an argument or an attribute of the module, or a view of one."""
    while value.unique() not in arguments and value.node().kind() != "prim::GetAttr":
        node = value.node()
        name = node.kind().partition("::")[2]
        is_view = name == "slice" or facts.launches_nothing(name)
        if not (list(node.inputs()) and (is_view or facts.facts_of(name).is_in_place)):
            return False
        value = next(iter(node.inputs()))
    return True


def _running_nodes(block: Any, takes_branches: bool) -> Iterator[GraphNode]:
    for node in block.nodes():
        yield node
        if takes_branches or node.kind() != "prim::If":
            for inner in node.blocks():
                yield from _running_nodes(inner, takes_branches)


def leaves_changes(graph: Graph, is_training: bool) -> bool:
    """A forecast that errs both ways. The interpreter still checks each write as it comes to it.

    A branch counts only in training, since every batch norm has one that updates its buffers.
    """
    arguments = {value.unique() for value in graph.inputs()}
    for node in _running_nodes(graph, takes_branches=is_training):
        if node.kind() == "prim::SetAttr":
            return True
        if facts.facts_of(node.kind().partition("::")[2]).is_in_place:
            written = next(iter(node.inputs()))
            if "Tensor" in str(written.type()) and _outlives(written, arguments):
                return True
    return False
