"""An isolated op's piece of the graph, and the step of our node that runs it.

    the caller's tensor ---> (handle) ---> alias ---> the op's own nodes

The op is given the *alias* of each input. Its piece of the graph is differentiated as far as the
*handle*, which has no memory, so that nothing is kept which autograd would free. A leaf is kept by
the graph anyway, so its alias is its handle too.
"""

import functools
from typing import Dict, List, Optional

import torch

from .._compat.autograd import SEES_NEW_DATA, Node
from .._compat.tensors import placeholder
from .._core.ops import Args, Op
from .._core.state import state
from .._core.thread import thread
from .._substitutes.same_gradient import remake_for
from .recompute import Gradients, Recomputation, differentiate, new_node


class Input:
    """One input that needs a gradient, for as long as the op's forward call lasts."""

    def __init__(self, op: Op, original: torch.Tensor, args: Args) -> None:
        self.original = original
        # A recomputation can be given another input that is known to have the same gradient.
        is_first = bool(args) and original is args[0]
        self.is_remade = is_first and not original.is_leaf and remake_for(op.qualified) is not None
        # A view would not do for either: its node is replaced when its base changes.
        if original.is_leaf:
            (self.alias,) = new_node([original], [original])
            self.handle = self.alias
        else:
            (self.handle,) = new_node([original], [placeholder(original)])
            (self.alias,) = new_node([self.handle], [original])
        self.entry: Node = self.alias.grad_fn  # Where the op's own nodes end.


class Piece:
    """The nodes of one call. `ends` has the inputs that they lead to, by our node's edges.

    A piece holds both of its ends by handles, so it keeps only what those nodes have saved.
    """

    def __init__(
        self, again: Recomputation, ends: Dict[int, Input], outputs: List[torch.Tensor]
    ) -> None:
        self._again: Optional[Recomputation] = again
        self._places = list(ends)
        self._inputs = [each.handle for each in ends.values()]
        self._outputs = [new_node([output], [placeholder(output)])[0] for output in outputs]
        self._leaves = [(e.alias, e.original) for e in ends.values() if e.original.is_leaf]
        self._is_one_step = len({output.grad_fn for output in outputs}) == 1
        self._is_exposed = False  # A gradient's graph leads into the piece, and may run it later.

    def backward(self, edges: int, gradients: Gradients) -> Gradients:
        """Run the step of our node, which has so many `edges`."""
        return thread.call_step(lambda: self._step(edges, gradients))

    def _step(self, edges: int, gradients: Gradients) -> Gradients:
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
                return differentiate(self._outputs, self._inputs, gradients, keep)
            except RuntimeError as error:
                # The outer pass may have come through that other way first, and freed the piece.
                if not (again and was_exposed and "second time" in str(error)):
                    raise
                return again.on_device(gradients)

        unguarded = functools.partial(thread.call_unguarded, on_device)
        found = unguarded() if again is None else again.backward(unguarded, gradients)
        # An output that had no gradient may have its own pass yet, through nodes that did not run.
        has_run_all = self._is_one_step or all(each is not None for each in gradients)
        if again is not None and is_last and has_run_all:
            self._let_go(was_freed=not keep and not again.was_recomputed)
        by_place = dict(zip(self._places, found))
        return [by_place.get(place) for place in range(edges)]

    def _let_go(self, was_freed: bool) -> None:
        """Free the tensors. An op that saved none can be passed again, so its nodes stay."""
        self._again, self._leaves = None, []
        if not was_freed:
            self._inputs, self._outputs = [], []
