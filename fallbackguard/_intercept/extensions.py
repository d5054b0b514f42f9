"""Patches on `torch.ops` and on scripted code.

They sit on the classes, so they see every op however and whenever its package was imported. An
extension's op is one unit: a mode would see only the innocent torch ops inside it.
"""

import functools
import types
from typing import Any, Callable, Dict, Optional, Tuple

import torch

from .. import _compat
from .._model.ops import TORCH, Op, op_for
from . import isolation as retry
from . import script, wrappers
from .patches import Patches, once


def handler(op: Optional[Op], fn: Callable[..., Any]) -> Callable[..., Any]:
    if op is None:
        return lambda wrapped, instance, args, kwargs: fn(*args, **kwargs)
    if op.kind == TORCH:
        return retry.fast_path(op)
    return lambda wrapped, instance, args, kwargs: retry.run(op, args, kwargs)


def _patch_op_class(patches: Patches, kind: type) -> None:
    native = vars(kind)["__call__"]
    known: Dict[int, Tuple[Any, Callable[..., Any]]] = {}

    @functools.wraps(native)
    def call(*args: Any, **kwargs: Any) -> Any:
        target = args[0]
        if _compat.is_compiling():
            return native(*args, **kwargs)
        if id(target) not in known:
            fn = functools.partial(native, target)
            known[id(target)] = (target, handler(op_for(_compat.qualified_name(target), fn), fn))
        return known[id(target)][1](None, None, args[1:], kwargs)

    patches.attribute(kind, "__call__", call)


def _patch_namespaces(patches: Patches) -> None:
    """Old torch's ops are builtins, so we step in as they are looked up."""
    known: Dict[int, Any] = {}

    def look_up(namespace: Any, name: str) -> Any:
        try:
            found = types.ModuleType.__getattribute__(namespace, name)
        except AttributeError:
            found = type(namespace).__getattr__(namespace, name)
        if type(found) is not types.BuiltinFunctionType or name.startswith("__"):
            return found
        if id(found) not in known:
            op = op_for(f"{namespace.name}::{name}", found)
            known[id(found)] = wrappers.patch(found, handler(op, found), name)
        return known[id(found)]

    patches.attribute(torch._ops._OpNamespace, "__getattribute__", look_up)


def _find(patches: Patches) -> None:
    for kind in _compat.op_classes():
        _patch_op_class(patches, kind)
    if not _compat.op_classes():
        _patch_namespaces(patches)
    script.add_to(patches)


patches = Patches(once(_find))
