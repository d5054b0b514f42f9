"""torch's C functions and tensor methods: finding them, and sending their calls to us.

Python functions such as `F.interpolate` end in these, and are left alone.
"""

import functools
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple, Union

import torch

from .._compat import cpython
from .._compat.compiler import hide_from_compiler
from .._compat.locks import patch_lock
from .._compat.namespaces import FUNCTIONS, TENSOR_BASE, OpNamespace, public_namespaces
from .._compat.torchscript import script_builtins
from .._core.facts import launches_nothing
from .._core.names import OPERATOR_METHODS, op_name
from .._core.ops import Function, Op, op_for
from .._report.log import warn
from .attribute import Attribute
from .handlers import Handlers, Table

_ITEM_METHODS = {name: vars(TENSOR_BASE)[name] for name in ("__getitem__", "__setitem__")}
_MOST_IDLE_CALLS = 10000


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclass: type
    for subclass in type.__subclasses__(kind):
        yield from _subclasses(subclass)


def _inherits(kind: type, method: str) -> bool:
    """Whether a tensor class has torch's own `__getitem__` or `__setitem__`."""
    owner = next(base for base in kind.__mro__ if method in vars(base))
    return vars(owner)[method] is _ITEM_METHODS[method]


class InPlace:
    """Redirects builtins by changing their type, so it does not matter who stored one, or when."""

    def __init__(self) -> None:
        self._retyping = cpython.Retyping()
        self._item_methods: List[str] = []
        self._in_place: Optional[bool] = False  # None while the types are changing.
        self._natives: Dict[int, Function] = {}  # By the id of each builtin.
        self._is_idle = False  # The builtins have our types, but their calls are not guarded.
        self._idle_calls = 0

    def add(self, builtin: Any, name: str, namespace: Any, native: Function) -> None:
        self._natives[id(builtin)] = native
        self._retyping.add(builtin)
        if _ITEM_METHODS.get(name) is builtin:
            self._item_methods.append(name)
        if self._in_place is not False:
            cpython.write_all(self._retyping.retype[-1:])

    def switch(self, in_place: bool, handlers: Optional[Handlers]) -> None:
        """Give the builtins our types or their own, and send their calls to any handlers."""
        if in_place != self._in_place:
            self._in_place = None
            # `x[i]` goes straight to C, unless its class's slot is told to look the method up.
            kinds = list(_subclasses(torch.Tensor)) if self._item_methods else []
            writes = list(self._retyping.retype if in_place else self._retyping.restore)
            for method in self._item_methods:
                native = cpython.item_slot(TENSOR_BASE, method).value
                value = cpython.looking_up(method) if in_place else native
                slots = [cpython.item_slot(k, method) for k in kinds if _inherits(k, method)]
                writes += [(slot, "value", value) for slot in slots]
            cpython.write_all(writes)
            self._in_place = in_place
        self._is_idle, self._idle_calls = in_place and handlers is None, 0
        if handlers is not None:
            self._retyping.send_to(handlers.__getitem__)
        else:
            self._retyping.send_to(self._while_idle if in_place else None, binds=False)

    def _while_idle(self, builtin: object) -> Function:
        """Return the builtin's C code, for a call between a guarded model's calls.

        Our types stay then, since changing them at each call would be slow. But a profiler does not
        list a call of such a type, so they go when there is one, and after many calls in any case.
        """
        native = self._natives[id(builtin)]
        self._idle_calls += 1
        if self._idle_calls < _MOST_IDLE_CALLS and not cpython.has_profiler():
            return native
        with patch_lock():
            if self._is_idle:
                self.switch(False, None)
        return lambda *args, **kwargs: native(*args, **kwargs)  # Only Python's calls are listed.

    @staticmethod
    def repair_indexing(kind: type) -> None:
        """Stop Python from taking a new tensor class for a sequence, which breaks indexing."""
        for method in _ITEM_METHODS:
            if _inherits(kind, method):
                cpython.item_slot(kind, method, as_sequence=True).value = 0


hide_from_compiler(InPlace._while_idle)


class ByName:
    """Redirects builtins by replacing their names, where `InPlace` does not fit the interpreter.

    Replacing names misses `x[i]` and stored functions.
    """

    def __init__(self) -> None:
        self._sites: List[Tuple[Any, str, Any, Function]] = []
        self._handlers: Optional[Handlers] = None

    def add(self, builtin: Any, name: str, namespace: Any, native: Function) -> None:
        if name == "__getitem__":
            message = "On this Python, indexing and stored torch functions are not guarded."
            warn("limited", message)

        @functools.wraps(builtin)
        def patch(*args: Any, **kwargs: Any) -> Any:
            handlers = self._handlers
            return (native if handlers is None else handlers[builtin])(*args, **kwargs)

        if id(builtin) in script_builtins():
            script_builtins()[id(patch)] = script_builtins()[id(builtin)]
        namespaces = public_namespaces()
        if namespace is not FUNCTIONS and namespace is not TENSOR_BASE:
            namespaces.append(namespace)
        for owner in namespaces:
            if getattr(owner, name, None) is builtin and name not in _ITEM_METHODS:
                self._sites.append((owner, name, builtin, patch))
                if self._handlers is not None:
                    setattr(owner, name, patch)

    def switch(self, in_place: bool, handlers: Optional[Handlers]) -> None:
        self._handlers = handlers
        on = handlers is not None
        for owner, name, builtin, patch in self._sites:
            if getattr(owner, name) is (builtin if on else patch):
                setattr(owner, name, patch if on else builtin)

    @staticmethod
    def repair_indexing(kind: type) -> None:
        pass


class Builtins:
    """The builtins of some namespaces, each with its op in the table and its calls redirected."""

    def __init__(self, table: Table, namespaces: Callable[[], List[Any]]) -> None:
        self._table = table
        self._namespaces = namespaces
        self._searched: Dict[int, Dict[str, Any]] = {}  # By a namespace's id, its members then.
        self._redirect: Union[InPlace, ByName, None] = None

    @property
    def redirect(self) -> Union[InPlace, ByName]:
        if self._redirect is None:
            self._redirect = InPlace() if cpython.can_retype() else ByName()
        return self._redirect

    def add(self, builtin: Any, name: str, namespace: Any) -> None:
        """Guard this attribute of a namespace, if it is a builtin that may launch."""
        if not isinstance(builtin, cpython.BUILTIN_TYPES):
            return
        entry = self._table.entries.get(id(builtin))
        if entry is not None:
            return self.add_op(builtin, name, namespace, entry.op)
        fn = cpython.native(builtin)
        op: Optional[Op] = None
        if isinstance(namespace, OpNamespace):
            op = op_for(f"{vars(namespace)['name']}::{name}", fn)
        elif name in OPERATOR_METHODS or not (name.startswith("__") or launches_nothing(name)):
            op = op_for(f"aten::{op_name(name)}", fn)
        self.add_op(builtin, name, namespace, op)

    def add_op(self, builtin: Any, name: str, namespace: Any, op: Optional[Op]) -> None:
        entry = self._table.add(builtin, op)
        if entry.op is not None and not entry.is_redirected:
            self.redirect.add(builtin, name, namespace, entry.op.native)
            entry.is_redirected = True

    def search(self) -> None:
        """Look again in each namespace that has changed, or whose search was cut short."""
        for namespace in self._namespaces():
            members = getattr(namespace, "__dict__", {})
            if self._searched.get(id(namespace)) != members:
                members = dict(members)
                for name in dir(namespace) if namespace is FUNCTIONS else members:
                    self.add(getattr(namespace, name, None), name, namespace)
                self._searched[id(namespace)] = members

    def subclass_patch(self) -> Attribute:
        """Make the patch that repairs each tensor class created while indexing is redirected."""

        def init_subclass(kind: Any, **options: Any) -> None:
            super(torch.Tensor, kind).__init_subclass__(**options)  # type: ignore[misc]
            self.redirect.repair_indexing(kind)

        method: Callable[..., None] = init_subclass
        return Attribute(torch.Tensor, "__init_subclass__", lambda original: classmethod(method))
