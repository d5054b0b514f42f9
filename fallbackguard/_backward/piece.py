"""An isolated op's piece of the graph, and the step of our node that runs it.

    the caller's tensor ---> (handle) ---> alias ---> the op's own nodes

The op is given the *alias* of each input. Its piece of the graph is differentiated as far as the
*handle*, which has no memory, so that nothing is kept which autograd would free. A leaf is kept by
the graph anyway, so its alias is its handle too.

Where `autograd.grad` would walk on past the handle at every step, a long graph would take quadratic
time. There the handle is a leaf, so that the piece is *cut* off, and a *link* stands for the edge.
"""

import functools
from typing import Any, Callable, Dict, List, Optional, Sequence

import torch

from .._compat.autograd import SEES_NEW_DATA, Node, has_saved
from .._compat.tensors import placeholder
from .._core.ops import Args, Op
from .._core.state import state
from .._core.thread import thread
from .._substitutes.same_gradient import remake_for
from .recompute import Gradients, Recomputation, differentiate, new_node


class Input:
    """One input that needs a gradient, for as long as the op's forward call lasts."""

    def __init__(self, op: Op, original: torch.Tensor, args: Args, is_cut: bool) -> None:
        self.original = original
        # A recomputation can be given another input that is known to have the same gradient.
        is_first = bool(args) and original is args[0]
        self.is_remade = is_first and not original.is_leaf and remake_for(op.qualified) is not None
        self.link: Optional[torch.Tensor] = None
        # A view would not do for either: its node is replaced when its base changes.
        if original.is_leaf and not is_cut:
            (self.alias,) = new_node([original], [original])
            self.handle = self.alias
        else:
            (self.handle,) = new_node([original], [placeholder(original)])
            if is_cut:
                self.link, self.handle = self.handle, self.handle.detach().requires_grad_()
            (self.alias,) = new_node([self.handle], [original])
        self.entry: Node = self.alias.grad_fn  # Where the op's own nodes end.

    def is_kept_by(self, op: Op, nodes: List[Node]) -> bool:
        """Return whether the graph would hold the caller's tensor without us."""
        if self.original.is_leaf or not op.is_builtin:  # An extension's nodes do not tell.
            return not self.is_remade
        return any(has_saved(node, self.alias) for node in nodes)


class Piece:
    """The nodes of one call. `ends` has the inputs that they lead to, by our node's edges.

    A piece holds both of its ends by handles, so it keeps only what those nodes have saved.
    """

    def __init__(
        self,
        op: Op,
        again: Recomputation,
        nodes: List[Node],
        ends: Dict[int, Input],
        outputs: List[torch.Tensor],
    ) -> None:
        self._again: Optional[Recomputation] = again
        self._places = list(ends)
        self._inputs = [each.handle for each in ends.values()]
        self._outputs = [new_node([output], [placeholder(output)])[0] for output in outputs]
        self._links = [each.link for each in ends.values() if each.link is not None]
        followed = [e for e in ends.values() if SEES_NEW_DATA and e.is_kept_by(op, nodes)]
        self._followed = [(each.alias, each.original) for each in followed]
        self._is_one_step = len({output.grad_fn for output in outputs}) == 1
        self._is_exposed = False  # A gradient's graph leads into the piece, and may run it later.

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        """Put the program's hook on the op's last node, where it would be without us.

        A recomputation would miss the hook, so from now on a refused kernel can only be relaunched.
        """
        self._again = None
        end: Node = self._outputs[0].grad_fn
        return end.next_functions[0][0].register_hook(hook)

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
        for alias, original in self._followed:
            alias.data = original.data

        def on_device(gradients: Gradients) -> Gradients:
            try:
                return differentiate(self._outputs, self._inputs, gradients, keep)
            except RuntimeError as error:
                # The outer pass may have come through that other way first, and freed the piece.
                if not (again and was_exposed and "second time" in str(error)):
                    raise
                return again.on_device(gradients)

        def compute(gradients: Gradients) -> Gradients:
            if again is None:
                return on_device(gradients)
            unguarded = functools.partial(thread.call_unguarded, lambda: on_device(gradients))
            found: Gradients = again.backward(unguarded, gradients)
            return found

        found = _linked(compute, gradients, self._inputs, self._links)
        # An output that had no gradient may have its own pass yet, through nodes that did not run.
        has_run_all = self._is_one_step or all(each is not None for each in gradients)
        if is_last and has_run_all:
            self._let_go(was_freed=not keep and not (again and again.was_recomputed))
        by_place = dict(zip(self._places, found))
        return [by_place.get(place) for place in range(edges)]

    def _let_go(self, was_freed: bool) -> None:
        """Free the tensors. An op that saved none can be passed again, so its nodes stay."""
        self._again, self._followed = None, []
        if not was_freed:
            self._inputs, self._outputs, self._links = [], [], []


def _linked(
    compute: Callable[[Gradients], Gradients],
    gradients: Gradients,
    handles: Sequence[torch.Tensor],
    links: Sequence[torch.Tensor],
) -> Gradients:
    """Return `compute(gradients)`. If that has a history, it ends at `handles`, which are cut off.

    So the results go behind a new node, which differentiates them and leads on to the `links`.
    """
    if not (links and torch.is_grad_enabled()):
        return compute(gradients)
    given = {id(each): each for each in gradients if each is not None and each.requires_grad}
    leaves = {key: each.detach().requires_grad_() for key, each in given.items()}
    found = compute([leaves.get(id(each), each) for each in gradients])
    outputs = [each for each in found if each is not None and each.requires_grad]
    handles, links = [*handles, *leaves.values()], [*links, *given.values()]
    further = functools.partial(differentiate, outputs, handles, keep=True)

    def step(gradients: Gradients) -> Gradients:
        return thread.call_step(lambda: _linked(further, gradients, handles, links))

    ours = iter(new_node(links, outputs, step) if outputs else ())
    return [next(ours) if each is not None and each.requires_grad else each for each in found]
