"""Patches on `torch.ops`.

The patches see every op, however and whenever its package was imported. An extension's op is one
unit: a dispatch mode would see only the innocent torch ops inside it.
"""

import functools
from typing import Any, List

from .._compat import dispatch
from .._compat.compiler import is_compiling
from .._compat.locks import patch_lock
from .._compat.namespaces import OpNamespace
from .._core.ops import Function, op_for
from .attribute import Attribute
from .builtins import Builtins
from .handlers import Table


def _guard_calls(table: Table, native: Function) -> Function:
    """Make the `__call__` of an op or an overload."""

    @functools.wraps(native)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return native(*args, **kwargs)
        target = args[0]
        entry = table.entries.get(id(target))
        if entry is None:
            op = op_for(dispatch.qualified_name(target), functools.partial(native, target))
            entry = table.add(target, op)
        if entry.op is None:
            return native(*args, **kwargs)
        return table.fast[entry](*args[1:], **kwargs)

    return call


def _add_on_lookup(builtins: Builtins, native: Function) -> Function:
    """Make the `__getattr__` of a namespace, on a torch whose ops are builtins."""

    def look_up(namespace: object, name: str) -> object:
        found = native(namespace, name)
        with patch_lock():
            builtins.add(found, name, namespace)
        return vars(namespace).get(name, found)

    return look_up


def patches(table: Table, builtins: Builtins) -> List[Attribute]:
    if dispatch.ops_are_builtins():
        return [Attribute(OpNamespace, "__getattr__", functools.partial(_add_on_lookup, builtins))]
    make = functools.partial(_guard_calls, table)
    return [Attribute(kind, "__call__", make) for kind in dispatch.op_classes()]
