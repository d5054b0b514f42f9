"""Making one opaque op's backward a step that can fail, and be rescued, by itself.

The op runs as usual, on aliases of its inputs. Its piece of the graph is then put behind a node of
ours, which runs that piece in a backward pass of its own. No gradient has been accumulated if a
launch is refused there, so none is counted twice.

This serves extensions, which may not check their backward launches, and old torch, which has no
dispatch modes. It is never done to the user's Python code, which could tell an alias from the
tensor that it was given.
"""

import functools
from typing import Any, Dict, List, Optional

import torch

from ..._compat import dispatch
from ..._compat.autograd import SEES_NEW_DATA
from ..._compat.tensors import base_of
from ..._cuda.copies import view_like
from ..._model import containers
from ..._model.ops import Args, Kwargs, Op
from ..._rescue import pipeline
from ..._state.process import state
from ..._state.thread import GUARDED, thread
from .recompute import (
    Gradients,
    Recomputation,
    differentiable_inputs,
    differentiate,
    new_node,
    nodes_between,
)

_NO_EDGE = torch.empty(0, device="cpu")


def applies_to(op: Op) -> bool:
    """Whether the op is isolated when it is given a tensor that needs a gradient."""
    if op.is_below_autograd or op.facts.is_in_place:
        return False
    return not op.is_torchs or (not dispatch.has_modes and op.facts.has_large_backward)


def _inputs_to_alias(op: Op, args: Args, kwargs: Kwargs) -> List[torch.Tensor]:
    """The arguments that need a gradient, or none if this call is not isolated."""
    if not applies_to(op) or kwargs.get("inplace") or "out" in kwargs:
        return []
    if thread.mode is not GUARDED or not (state.scoped or state.guard()):
        return []
    return differentiable_inputs(args, kwargs)


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """The slow path: call the op through the pipeline, isolated if it needs to be."""
    inputs = _inputs_to_alias(op, args, kwargs) if torch.is_grad_enabled() else []
    if not inputs:
        return pipeline.run(op, args, kwargs)
    # A view would not do: its node is replaced when its base changes.
    aliases = [new_node([tensor], [tensor])[0] for tensor in inputs]
    entries = [alias.grad_fn for alias in aliases]
    alias_of = dict(zip(map(id, inputs), aliases))
    args = tuple(alias_of.get(id(value), value) for value in args)
    kwargs = {name: alias_of.get(id(value), value) for name, value in kwargs.items()}
    result = pipeline.run(op, args, kwargs)

    every = containers.tensors(result)
    replacements: Dict[int, Any] = dict(zip(map(id, aliases), inputs))
    is_pure = True
    for tensor, alias, entry in zip(inputs, aliases, entries):
        if alias.grad_fn is not entry:  # The values are there already, but not their history.
            tensor.copy_(alias)
            is_pure = False
        views = [view for view in every if base_of(view) is alias and view.dtype == alias.dtype]
        replacements.update({id(view): view_like(view, alias, tensor) for view in views})
    places = [index for index, tensor in enumerate(every) if tensor.requires_grad]
    outputs = [every[index] for index in places]
    nodes = None
    if is_pure:  # An output may also be an argument that needed no gradient, given as its `out`.
        nodes = nodes_between(
            outputs, containers.tensors((args, kwargs)), [(entry, 0) for entry in entries]
        )
    reached = {earlier for node in nodes or () for earlier, _ in node.next_functions}
    used = [alias for alias in aliases if alias.grad_fn in reached]
    if nodes and used:
        # Ours has the edges of the op's own node, if it is one: a module's hooks count on them.
        edges = [alias.grad_fn for alias in used]
        if len(nodes) == 1:
            edges = [earlier for earlier, _ in nodes[0].next_functions]
        ends = {edges.index(alias.grad_fn): replacements[id(alias)] for alias in used}
        again = Recomputation(op, args, kwargs, used, places, thread.guard)
        step = functools.partial(_Piece(again, used, outputs, ends).backward, len(edges))
        given = [ends[at] if at in ends else _NO_EDGE for at in range(len(edges))]
        replacements.update(zip(map(id, outputs), new_node(given, outputs, step)))
    return containers.replaced(result, replacements)


class _Piece:
    """One call's piece of the graph. `ends` has each alias's original, by its edge's place."""

    def __init__(
        self,
        again: Recomputation,
        aliases: List[torch.Tensor],
        outputs: List[torch.Tensor],
        ends: Dict[int, torch.Tensor],
    ) -> None:
        self._again: Optional[Recomputation] = again
        self._aliases = aliases
        self._outputs = outputs
        self._places = list(ends)
        self._leaves = [pair for pair in zip(aliases, ends.values()) if pair[1].is_leaf]
        self._is_exposed = False  # A gradient's own graph leads into it, and may run it later.

    def backward(self, edges: int, gradients: Gradients) -> Gradients:
        """The step of our node, which has so many edges."""
        if not self._outputs:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but its saved tensors have "
                "been freed. Specify retain_graph=True when calling backward the first time."
            )
        again = self._again
        was_exposed = self._is_exposed
        is_last = state.frees_graph()
        self._is_exposed = was_exposed or torch.is_grad_enabled()
        keep = self._is_exposed or not is_last
        if SEES_NEW_DATA:
            for alias, leaf in self._leaves:
                alias.data = leaf.data

        def on_device() -> Gradients:
            try:
                return differentiate(self._outputs, self._aliases, gradients, keep)
            except RuntimeError as error:
                # The outer pass may have come through that other way first, and freed the piece.
                if not (again and was_exposed and "second time" in str(error)):
                    raise
                return again.on_device(gradients)

        attempt = functools.partial(thread.call_unguarded, on_device)
        found = again.backward(attempt, gradients) if again else attempt()
        if again and is_last:
            self._let_go(was_freed=not keep and not again.was_recomputed)
        by_place = dict(zip(self._places, found))
        return [by_place.get(place) for place in range(edges)]

    def _let_go(self, was_freed: bool) -> None:
        """Free the tensors. An op that saved none can be passed again, so its nodes stay."""
        self._again, self._leaves = None, []
        if not was_freed or any(base_of(output) is not None for output in self._outputs):
            self._aliases, self._outputs = [], []
        for tensor in self._aliases + self._outputs:
            tensor.data = tensor.new_empty(1).as_strided(tensor.shape, [0] * tensor.dim())
