"""TorchScript's private API: its scripts, their graphs and their modules."""

import functools
import weakref
from typing import Any, Callable, ContextManager, Dict, List, MutableMapping

import torch

from .cpython import instances_of
from .features import has

Script = Any  # A scripted function or method.
Graph = Any
GraphNode = Any
_C: Any = torch._C
_jit: Any = torch.jit
_owners: MutableMapping[Script, Any] = weakref.WeakKeyDictionary()


def script_builtins() -> Dict[int, str]:
    """Return TorchScript's table from a function's id to its op."""
    module = _jit._builtins if has("jit._builtins._get_builtin_table") else _jit
    table: Dict[int, str] = module._get_builtin_table()
    return table


def script_classes() -> List[type]:
    """List the classes whose instances run scripted code."""
    return [_C.ScriptFunction, _C.ScriptMethod]


_UNPATCHED_CALLS = [kind.__call__ for kind in script_classes()]


def is_method(script: Script) -> bool:
    return isinstance(script, _C.ScriptMethod)


def script_owner(method: Script) -> Any:
    """Return the module that a scripted method belongs to, or None if that cannot be found."""
    if hasattr(method, "owner"):
        return method.owner
    if method not in _owners:  # Old torch does not say, so we ask each scripted module, once.
        modules = instances_of(_jit.ScriptModule)
        holders = [each._c for each in modules if vars(each).get(method.name) is method]
        _owners[method] = holders[0] if holders else None
    return _owners[method]


def script_attribute(owner: Any, name: str) -> Any:
    """Return an attribute of a scripted module, as TorchScript itself sees it."""
    value = owner.getattr(name)
    return value._c if issubclass(type(value), torch.jit.ScriptModule) else value


def inlined_graph(script: Script) -> Graph:
    """Return a copy of the script's graph, with the code that it calls written into it."""
    graph = script.graph.copy()
    _C._jit_pass_inline(graph)
    return graph


def as_function(node: GraphNode) -> Callable[..., Any]:
    """Return a scripted function of one node. Its calls do not come to our patches."""
    graph = _C.Graph()
    inputs = [graph.addInput().setType(value.type()) for value in node.inputs()]
    clone = graph.createClone(node, lambda value: inputs[0])
    for place, value in enumerate(inputs):
        clone.replaceInput(place, value)
    outputs = list(graph.appendNode(clone).outputs())
    if len(outputs) != 1:
        packed = graph.appendNode(graph.create("prim::TupleConstruct", outputs))
        outputs = [packed.output().setType(_C.TupleType([out.type() for out in outputs]))]
    graph.registerOutput(outputs[0])
    return functools.partial(_UNPATCHED_CALLS[0], _C._create_function_from_graph("node", graph))


def without_fusion() -> ContextManager[Any]:
    block: ContextManager[Any] = _jit.optimized_execution(False)
    return block
