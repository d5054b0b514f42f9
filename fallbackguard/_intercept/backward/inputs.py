"""How an isolated op holds each input that needs a gradient: no longer than autograd would.

    the caller's tensor ---> (handle) ---> alias ---> the op's own nodes

The op is given the *alias*. The op's piece of the graph is differentiated as far as the *handle*,
which has no memory. A leaf is kept by the graph anyway, so its alias serves as its handle.
"""

import enum
from typing import Callable, Optional

import torch

from ..._compat import dispatch
from ..._compat.autograd import Node
from ..._compat.tensors import placeholder, version, weakly
from ..._kernels.same_gradient import remake_for
from ..._model.ops import (
    EXTENSION,
    Args,
    Op,
)
from .recompute import new_node


class Hold(enum.Enum):
    """What a recomputation of the op is given for an input."""

    KEEP = "the input, which is a leaf, or is one that autograd saves or that nothing can replace"
    REMAKE = "another input that is known to give the same gradient"
    WEAK = "the input, if autograd or the program still has it"


def _hold_for(op: Op, tensor: torch.Tensor, args: Args) -> Hold:
    if tensor.is_leaf:
        return Hold.KEEP
    if args and tensor is args[0] and remake_for(op.qualified) is not None:
        return Hold.REMAKE
    # Only torch 2 can do without the input, by rescuing each op inside the backward step.
    if dispatch.has_modes and op.kind is EXTENSION:
        return Hold.WEAK
    return Hold.KEEP


class Input:
    """One input, for as long as the op's forward call lasts."""

    def __init__(self, op: Op, original: torch.Tensor, args: Args) -> None:
        self.original = original
        self.hold = _hold_for(op, original, args)
        # A view would not do for either: its node is replaced when its base changes.
        if original.is_leaf:
            (self.alias,) = new_node([original], [original])
            self.handle = self.alias
        else:
            (self.handle,) = new_node([original], [placeholder(original)])
            (self.alias,) = new_node([self.handle], [original])
        self.entry: Node = self.alias.grad_fn  # Where the op's own nodes end.

    def while_unchanged(self) -> Callable[[], Optional[torch.Tensor]]:
        """A function that gives the input while it is alive and has not been written to."""
        references, writes = [weakly(self.alias), weakly(self.original)], version(self.alias)

        def get() -> Optional[torch.Tensor]:
            for reference in references:
                tensor = reference()
                if tensor is not None and version(tensor) == writes:
                    return tensor
            return None

        return get
