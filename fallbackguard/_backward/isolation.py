"""Making one opaque op's backward a step that can fail, and be rescued, by itself.

The op runs as usual, on aliases of its inputs. Its piece of the graph is then put behind a node of
ours, which runs that piece in a backward pass of its own. No gradient has been accumulated if a
launch is refused there, so none is counted twice.

Isolation is for old torch, which has no dispatch modes, and for guarded native code. It is never
done to the user's Python code, which could tell an alias from the tensor that it was given.
"""

import functools
from typing import Any, Dict, List

import torch

from .._compat import dispatch
from .._compat.autograd import WALKS_PAST_INPUTS, nodes_under
from .._compat.modes import autocast_dtype
from .._compat.tensors import base_of
from .._core import blame, containers, rescue
from .._core.calls import convolution_words
from .._core.facts import has_backward_op
from .._core.ops import EXTENSION, Args, Kwargs, Op
from .._core.state import state
from .._core.thread import thread
from .._cpu.copies import view_like
from .._launch.pending import pending
from .._substitutes.same_gradient import remake_for
from .piece import Input, Piece
from .recompute import Recomputation, differentiable_inputs, new_node, nodes_between, with_others

_NO_EDGE = torch.empty(0, device="cpu")


def applies_to(op: Op) -> bool:
    """Return whether the op is isolated when it is given a tensor that needs a gradient."""
    if op.is_below_autograd or op.facts.is_in_place:
        return False
    if op.is_builtin:
        return not dispatch.has_modes and op.facts.has_large_backward
    if op.kind is EXTENSION and dispatch.has_modes:
        # torch 2 shows us each op inside the step, so a healthy graph is left as it is. Only an
        # option or a decisions file can ask for the step as a whole.
        return f"{op.name}_backward" in state.named_ops and not has_backward_op(op.qualified)
    return True


def _inputs_to_alias(op: Op, args: Args, kwargs: Kwargs) -> List[torch.Tensor]:
    """Return the arguments that need a gradient, or none if this call is not isolated."""
    if not applies_to(op) or kwargs.get("inplace") or "out" in kwargs:
        return []
    inputs = differentiable_inputs(args, kwargs) if blame.is_guarded() else []
    return [] if inputs and op.is_builtin and _is_left_to_the_hook(op, args, kwargs) else inputs


def _is_left_to_the_hook(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Return whether a call of torch's keeps its own graph, so that only a relaunch rescues it."""
    lists = [value for value in (*args, *kwargs.values()) if isinstance(value, (list, tuple))]
    if any(getattr(item, "requires_grad", False) for each in lists for item in each):
        return True  # Only arguments get aliases, and not the items of one.
    if f"{op.name}_backward" in state.named_ops:
        return False
    if autocast_dtype() is not None and remake_for(op.qualified) is None:
        return True  # The op may save a converted input, and we would keep the first beside it.
    # cuDNN fits its kernels to the GPU.
    if not (torch.backends.cudnn.enabled and getattr((*args, None)[0], "is_cuda", False)):
        return False
    if op.facts.is_convolution:
        return {"ungrouped", "undilated"} <= set(convolution_words(op, args, kwargs))
    return op.name == "batch_norm"


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Call the op through the rescue loop, isolated if it needs to be: the slow path."""
    inputs = _inputs_to_alias(op, args, kwargs) if torch.is_grad_enabled() else []
    if not inputs:
        return rescue.run(op, args, kwargs)
    # If a cut piece cannot go behind our node, the op must run again. Only torch's are safe to.
    is_cut = WALKS_PAST_INPUTS and op.is_builtin
    every_input = [Input(op, tensor, args, is_cut) for tensor in inputs]
    alias_of = {id(each.original): each.alias for each in every_input}
    args, kwargs = with_others(args, kwargs, alias_of)
    result = rescue.run(op, args, kwargs)

    every = containers.tensors(result)
    replacements: Dict[int, Any] = {id(each.alias): each.original for each in every_input}
    is_pure = True
    for each in every_input:
        original, alias = each.original, each.alias
        if alias.grad_fn is not each.entry:  # The values are there already, but not their history.
            original.copy_(alias)
            is_pure = False
        views = [view for view in every if base_of(view) is alias and view.dtype == alias.dtype]
        replacements.update({id(view): view_like(view, alias, original) for view in views})
    ours = _behind_our_node(op, args, kwargs, every_input, every) if is_pure else {}
    replacements.update(ours)
    if is_cut and any(each.requires_grad and id(each) not in replacements for each in every):
        originals = {id(each.alias): each.original for each in every_input}
        return rescue.run(op, *with_others(args, kwargs, originals))
    return containers.replaced(result, replacements)


def _behind_our_node(
    op: Op, args: Args, kwargs: Kwargs, inputs: List[Input], results: List[torch.Tensor]
) -> Dict[int, torch.Tensor]:
    """Isolate the results that have a history, if that can be done. Return the new ones by id."""
    outputs = [tensor for tensor in results if tensor.requires_grad]
    # An output may also be an argument that needed no gradient, given as its `out`.
    given = containers.tensors((args, kwargs))
    nodes = nodes_between(outputs, given, [(each.entry, 0) for each in inputs])
    reached = {earlier for node in nodes or () for earlier, _ in node.next_functions}
    used = [each for each in inputs if each.entry in reached]
    if not nodes or not used or not _all_use(outputs, used):
        return {}
    # Our node has the edges of the op's own node, if it is one: a module's hooks count on them.
    edges = [each.entry for each in used]
    if len(nodes) == 1:
        edges = [earlier for earlier, _ in nodes[0].next_functions]
    if not op.is_builtin:
        for node in nodes:
            node.register_hook(_stop_if_launch_failed)
    ends = {edges.index(each.entry): each for each in used}
    piece = Piece(op, _recomputation(op, args, kwargs, inputs, used, results), nodes, ends, outputs)
    sources = [ends[at].original if at in ends else _NO_EDGE for at in range(len(edges))]
    ours = new_node(sources, outputs, functools.partial(piece.backward, len(edges)))
    if len(nodes) > 1:
        vars(ours[0].grad_fn)["register_hook"] = piece.register_hook
    return dict(zip(map(id, outputs), ours))


def _all_use(outputs: List[torch.Tensor], inputs: List[Input]) -> bool:
    """Return whether each output has a history from each input. Else one node would tie them."""
    last_nodes = {output.grad_fn for output in outputs}
    if len(last_nodes) == 1:
        return True
    entries = {each.entry for each in inputs}
    for last in last_nodes:
        nodes = nodes_under([last], stop=entries)
        if not entries <= {earlier for node in nodes for earlier, _ in node.next_functions}:
            return False
    return True


def _recomputation(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    inputs: List[Input],
    used: List[Input],
    results: List[torch.Tensor],
) -> Recomputation:
    """Keep the call for recomputing, with a handle in place of each input that is not kept."""
    kept = {id(each.alias): each.handle if each.is_remade else each.alias for each in inputs}
    args, kwargs = with_others(args, kwargs, kept)
    places = [index for index, tensor in enumerate(results) if tensor.requires_grad]
    wanted = [kept[id(each.alias)] for each in used]
    again = Recomputation(op, args, kwargs, wanted, places, thread.guard)
    if inputs[0].is_remade:
        again.remake_first_argument([tensor for tensor in results if not tensor.requires_grad])
    return again


def _stop_if_launch_failed(*gradients: object) -> None:
    """End a step with a pending launch error, before autograd frees what a second try needs."""
    if pending.blocking():
        raise RuntimeError("a launch was refused in this backward step")
