"""Patches on `torch.ops`.

They see every op, however and whenever its package was imported. An extension's op is one unit: a
dispatch mode would see only the innocent torch ops inside it.
"""

import functools
from typing import Any, Dict

import torch

from .._compat import dispatch
from .._compat.compiler import is_compiling
from .._model.ops import op_for
from .._state.process import state
from .builtins import extension_builtins
from .patches import Attribute, patches
from .table import table


def _patch_call(native: Any) -> Any:
    keys: Dict[int, Any] = {}  # By the id of an op that we have met: that op, and its key.

    @functools.wraps(native)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return native(*args, **kwargs)
        target = args[0]
        if id(target) not in keys:
            op = op_for(dispatch.qualified_name(target), functools.partial(native, target))
            keys[id(target)] = (target, table.add(op))
        key = keys[id(target)][1]
        return table.quick[key](*args[1:], **kwargs) if key else native(*args, **kwargs)

    return call


def _patch_lookup(native: Any) -> Any:
    def look_up(namespace: Any, name: str) -> Any:
        found = native(namespace, name)
        with state.lock():
            extension_builtins.add(found, name, namespace)
        return vars(namespace).get(name, found)

    return look_up


if dispatch.ops_are_builtins():
    patches.attributes.append(Attribute(torch._ops._OpNamespace, "__getattr__", _patch_lookup))
else:
    patches.attributes += [Attribute(k, "__call__", _patch_call) for k in dispatch.op_classes()]
