"""Hiding the spare dispatch key from compiled code that runs inside a backward pass.

torch.compile counts the key among its guards, and would compile that code a second time. It is
reached from a custom `Function`'s backward, or from a checkpoint's recomputation. Both are Python,
whose ops the other patches guard.
"""

import functools
from typing import Any, List, Optional

import torch

from ..._compat import dispatch
from ..._compat.autograd import FunctionNode
from ..._compat.compiler import has_compiled_code
from ..._compat.dispatch import SpareKey
from ..._model.ops import Function
from ..._state.process import state
from ..attribute import Attribute

_HAS_HIDDEN = "_fallbackguard_has_hidden_the_key"


def _key_to_hide() -> Optional[SpareKey]:
    spare = dispatch.spare_key() if state.passes and has_compiled_code() else None
    return spare if spare is not None and spare.is_on() else None


def _in_a_step(native: Function) -> Function:
    """The `apply` of every custom Function's node."""

    @functools.wraps(native)
    def apply(ctx: Any, *gradients: Any) -> Any:
        spare = _key_to_hide()
        if spare is None:
            return native(ctx, *gradients)
        return spare.call(False, lambda: native(ctx, *gradients))

    return apply


def _from_hooks(native: Function) -> Function:
    """The `__enter__` of saved-tensor hooks, under which a checkpoint recomputes."""

    @functools.wraps(native)
    def enter(hooks: Any) -> Any:
        spare = _key_to_hide()
        if spare is not None:
            vars(hooks)[_HAS_HIDDEN] = spare
            spare.switch(False)
        return native(hooks)

    return enter


def _until_their_end(native: Function) -> Function:
    @functools.wraps(native)
    def leave(hooks: Any, *raised: Any) -> Any:
        spare = vars(hooks).pop(_HAS_HIDDEN, None)
        if spare is not None:
            spare.switch(True)
        return native(hooks, *raised)

    return leave


def patches() -> List[Attribute]:
    if not dispatch.has_modes:
        return []
    hooks = torch.autograd.graph.saved_tensors_hooks
    return [
        Attribute(FunctionNode, "apply", _in_a_step),
        Attribute(hooks, "__enter__", _from_hooks),
        Attribute(hooks, "__exit__", _until_their_end),
    ]
