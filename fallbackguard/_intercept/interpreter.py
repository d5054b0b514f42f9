"""Runs a TorchScript graph one node at a time, so that each op passes through the rescue loop.

Control flow and containers are handled here. Every other node becomes a one-node function, which
TorchScript itself runs: its meaning is exactly what it was in the graph.
"""

import functools
import itertools
import operator
from typing import Any, Callable, Dict, FrozenSet, Iterator, List, Optional, Set

from .._compat.tensors import is_plain_memory, storage_key, version
from .._compat.torchscript import (
    GraphNode,
    Script,
    as_function,
    inlined_graph,
    is_method,
    script_attribute,
    script_owner,
    without_fusion,
)
from .._core import containers, cures, facts
from .._core.ops import Args, Kwargs, Op, Place, op_for
from .._core.state import state
from .._core.thread import thread
from .._errors import CannotFallBack
from .handlers import Table

_UNSUPPORTED = {
    "prim::PythonOp": "it calls back into Python",
    "prim::CallMethod": "it calls through an interface",
    "prim::CreateObject": "it creates an object of a scripted class",
    "prim::Enter": "it has a with block",
    "prim::fork": "it forks",
}
_IN_PYTHON: Dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "aten::size": lambda tensor, dim=None: list(tensor.shape) if dim is None else tensor.size(dim),
    "aten::dim": lambda tensor: tensor.dim(),
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::unchecked_cast": lambda value: value,
    "prim::unchecked_unwrap_optional": lambda value: value,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2])),
}
# On a list or dict, which TorchScript would copy at the boundary.
_ON_CONTAINERS: Dict[str, Callable[..., Any]] = {
    "aten::__getitem__": operator.getitem,
    "aten::len": len,
}
_CHANGING_CONTAINERS: Dict[str, Callable[..., Any]] = {
    "aten::_set_item": operator.setitem,
    "aten::Delete": operator.delitem,
    "aten::add_": operator.iadd,
    "aten::mul_": operator.imul,
    **{
        f"aten::{name}": functools.partial(lambda name, box, *args: getattr(box, name)(*args), name)
        for name in "append extend insert pop clear reverse update setdefault popitem".split()
    },
}
_numbers = itertools.count()


def _cannot_rerun(why: str) -> CannotFallBack:
    reason = f"a launch was refused in scripted code that cannot be rerun: {why}"
    return CannotFallBack(reason, cures.WITHOUT_JIT, is_final=True)


class _GraphFrame:
    """The values of one run of a graph."""

    def __init__(self, is_repeating: bool) -> None:
        self.values: Dict[int, Any] = {}
        self.is_repeating = is_repeating  # The failed first try has already run this far.
        self.outside: Set[int] = set()  # The keys of storages that outlive the call.

    def admit(self, value: Any) -> Any:
        """Note that the value comes from outside the call, and give it back."""
        if self.is_repeating:
            tensors = filter(is_plain_memory, containers.tensors(value))
            self.outside.update(map(storage_key, tensors))
        return value


Step = Callable[[_GraphFrame], None]


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _ids(values: Any) -> List[int]:
    return [value.unique() for value in values]


def _is_container(value: Any) -> bool:
    return value.type().kind() in ("ListType", "DictType")


def _launches(node: GraphNode) -> bool:
    values = (*node.inputs(), *node.outputs())
    return not node.kind().startswith("prim::") and any("Tensor" in str(v.type()) for v in values)


def _name(node: GraphNode) -> str:
    if node.kind() == "aten::__interpolate" and node.inputsAt(3).toIValue() == "bilinear":
        return "upsample_bilinear2d"
    return str(node.kind()).partition("::")[2]


class ScriptProgram:
    """A script's graph, as steps that Python can run, with no reference to the script itself."""

    def __init__(self, script: Script, table: Table) -> None:
        self.number = next(_numbers)
        self.names: FrozenSet[str] = frozenset()  # The names of the script's ops.
        self.has_extensions = False
        self.has_run = False
        self._table = table
        self._steps: Optional[List[Step]] = None
        self._constants: Dict[int, Any] = {}  # The constants that no step can change.
        try:
            self._graph = inlined_graph(script)
        except RuntimeError as error:
            self._flaw: Optional[str] = f"its graph cannot be read ({error})"
            return
        nodes = list(_nodes(self._graph))
        self.names = frozenset(_name(node) for node in nodes if _launches(node))
        self.has_extensions = any(
            n.kind().partition("::")[0] not in ("aten", "prim") for n in nodes
        )
        self._flaw = next(filter(None, map(self._flaw_in, nodes)), None)

    def can_run(self, script: Script) -> bool:
        return self._why_not(script) is None

    def _why_not(self, script: Script) -> Optional[str]:
        """Say why this call cannot be interpreted, if it cannot."""
        if self._flaw is None and self._steps is None:
            try:
                self._steps = self._compile(self._graph)
            except (RuntimeError, TypeError) as error:
                self._flaw = f"a node cannot run alone ({str(error).splitlines()[0]})"
        if is_method(script) and script_owner(script) is None:
            return "this torch does not tell which module the method belongs to"
        return self._flaw

    @staticmethod
    def _flaw_in(node: GraphNode) -> Optional[str]:
        kind = node.kind()
        if "c10d" in kind:
            return "it calls a distributed collective"
        first = next(iter(node.inputs()), None)
        if first is not None and _is_container(first):
            if kind in ("aten::sort", "aten::remove"):
                return "it reorders a list in place"
            if kind in _CHANGING_CONTAINERS and first.node().kind() == "prim::GetAttr":
                return "it changes a list or dict of its module"
        return _UNSUPPORTED.get(kind)

    def run(self, script: Script, args: Args, kwargs: Kwargs, is_second_run: bool) -> Any:
        """Interpret one call, or raise `CannotFallBack` if that cannot be done safely."""
        why_not = self._why_not(script)
        if why_not is not None:
            raise _cannot_rerun(why_not)
        frame = _GraphFrame(is_repeating=is_second_run)
        # TorchScript takes lists and dicts by value.
        given = frame.admit(
            containers.replaced(self._bind(script, args, kwargs), {}, copy_all=True)
        )
        frame.values.update(self._constants)
        frame.values.update(zip(_ids(self._graph.inputs()), given))
        with without_fusion():
            for step in self._steps or ():
                step(frame)
        self.has_run = True
        results = [frame.values[index] for index in _ids(self._graph.outputs())]
        return results[0] if len(results) == 1 else tuple(results)

    def _bind(self, script: Script, args: Args, kwargs: Kwargs) -> List[Any]:
        """List the call's arguments, all by position."""
        given, named = list(args), dict(kwargs)
        if is_method(script):
            given.insert(0, script_owner(script))
        for argument in script.schema.arguments[len(given) :]:
            given.append(named.pop(argument.name, argument.default_value))
        if named or len(given) != len(script.schema.arguments):
            raise TypeError(f"these arguments do not fit {script.schema}")
        return given

    def _compile(self, block: Any) -> List[Step]:
        steps = []
        for node in filter(_is_needed, block.nodes()):
            if (
                node.kind() == "prim::Constant"
                and type(node.output().toIValue()) in containers.ATOMS
            ):
                self._constants[node.output().unique()] = node.output().toIValue()
            else:
                steps.append(self._step(node))
        return steps

    def _block(self, block: Any) -> Callable[..., List[Any]]:
        steps, inputs, outputs = self._compile(block), _ids(block.inputs()), _ids(block.outputs())

        def run(frame: _GraphFrame, *values: Any) -> List[Any]:
            frame.values.update(zip(inputs, values))
            for step in steps:
                step(frame)
            return [frame.values[index] for index in outputs]

        return run

    def _step(self, node: GraphNode) -> Step:
        inputs, outputs, evaluate = _ids(node.inputs()), _ids(node.outputs()), self._meaning(node)
        spreads = len(outputs) != 1 or node.kind().endswith(("::If", "::Loop", "Unpack"))

        def step(frame: _GraphFrame) -> None:
            values = frame.values
            result = evaluate(frame, *map(values.__getitem__, inputs))
            if not spreads:
                values[outputs[0]] = result
            elif outputs:
                values.update(zip(outputs, result))

        return step

    def _meaning(self, node: GraphNode) -> Callable[..., Any]:
        """Return the function that computes a node, from the frame and the node's inputs."""
        kind, blocks = node.kind(), [self._block(block) for block in node.blocks()]
        if kind == "prim::Constant":
            value = node.output().toIValue()
            if type(value) is list and containers.ATOMS.issuperset(map(type, value)):
                return lambda frame: list(value)
            return lambda frame: frame.admit(containers.replaced(value, {}, copy_all=True))
        if kind == "prim::If":
            return lambda frame, condition: blocks[0 if condition else 1](frame)
        if kind == "prim::Loop":
            return functools.partial(_loop, blocks[0])
        if kind == "prim::GetAttr":
            name = node.s("name")
            return lambda frame, owner: frame.admit(script_attribute(owner, name))
        if kind == "prim::SetAttr":
            return functools.partial(_set_attribute, node.s("name"))
        if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
            return functools.partial(_unpack, node.outputsSize())
        on_container = any(map(_is_container, list(node.inputs())[:1]))
        if on_container and kind in _CHANGING_CONTAINERS:
            return functools.partial(_change, kind)
        plain = _IN_PYTHON.get(kind)
        if plain is None and on_container:
            plain = _ON_CONTAINERS.get(kind)
        fn = plain or as_function(node)
        op = None
        if plain is None and _launches(node):
            writes = "!" in getattr(node, "schema", str)()
            op = op_for(kind, fn, _name(node), Place.SCRIPT, writes)
        if op is None:
            return lambda frame, *values: fn(*values)
        return _NodeOp(op, self._table)


def _is_needed(node: GraphNode) -> bool:
    """Whether the node must run. Inlining leaves unused constants that have no Python value."""
    return bool(node.kind() != "prim::Constant" or node.hasUses())


def _loop(
    body: Callable[..., List[Any]], frame: _GraphFrame, most: int, going: bool, *carried: Any
) -> Any:
    turn, values = 0, list(carried)
    while going and turn < most:
        going, *values = body(frame, turn, *values)
        turn += 1
    return values


def _unpack(count: int, frame: _GraphFrame, values: Any) -> Any:
    if len(values) != count:
        raise RuntimeError(f"Expected {count} elements in a list but found {len(values)}")
    return values


def _set_attribute(name: str, frame: _GraphFrame, owner: Any, value: Any) -> None:
    if frame.is_repeating:
        raise _cannot_rerun(f"it had already set its module's {name}")
    owner.setattr(name, value)


def _change(kind: str, frame: _GraphFrame, container: Any, *args: Any) -> Any:
    result = _CHANGING_CONTAINERS[kind](container, *args)
    return result if kind in ("aten::pop", "aten::popitem", "aten::setdefault") else container


class _NodeOp:
    """A node that launches, as an op."""

    def __init__(self, op: Op, table: Table) -> None:
        self._op = op
        self._table = table
        self._underneath = table.underneath
        self._fast_handler = table.fast_handler(op)

    def __call__(self, frame: _GraphFrame, *args: Any) -> Any:
        if frame.is_repeating:
            return self._repeat(frame, args)
        if thread.rerun is None and self._table.underneath is self._underneath:
            return self._fast_handler(*args)
        return self._table.slow_handler(self._op)(*args)

    def _repeat(self, frame: _GraphFrame, args: Args) -> Any:
        """Run an op that the first try may have run too, unless its writes outlive the call."""
        op = self._op
        wrote = f"{op.name} had already changed one of its inputs or buffers"
        if any(storage_key(t) in frame.outside for t in facts.written_by(op.name, args, {})):
            raise _cannot_rerun(wrote)
        tensors = [t for t in containers.tensors(args) if is_plain_memory(t)]
        versions = [(t, version(t)) for t in tensors if storage_key(t) in frame.outside]
        was_known = op.name in state.decisions.names
        result = self._table.slow_handler(op)(*args)
        if any(version(tensor) != before for tensor, before in versions):
            raise _cannot_rerun(wrote)
        if op.is_builtin and not was_known and op.name in state.decisions.names:
            frame.is_repeating = False  # The first try failed at this op.
        return result
