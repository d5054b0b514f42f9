"""Every trick that depends on how CPython lays out its objects.

Each is tried on a scratch object first. Its callers have a slower way for when that fails.
"""

import collections
import ctypes
import functools
import itertools
import sys
import types
from typing import Any, Callable, Dict, Iterable, List, Mapping, Optional, Tuple

Write = Tuple[Any, str, Any]  # The arguments of a `setattr`.

_WORD = ctypes.sizeof(ctypes.c_void_p)
_HEADER = object.__basicsize__
# The places of a type's fields, in words after the header that every object has.
_AS_SEQUENCE, _AS_MAPPING, _FLAGS, _DESCR_GET = 11, 12, 19, 32
_ITEM_SLOTS = {"__getitem__": (1, 3), "__setitem__": (2, 5)}  # In the mapping and sequence tables.
_BASETYPE, _METHOD_DESCRIPTOR = 1 << 10, 1 << 17

METHOD_TYPES = (type(str.join), type(object.__init__))
BUILTIN_TYPES = (types.BuiltinFunctionType, *METHOD_TYPES)


def write_all(writes: Iterable[Write]) -> None:
    """No bytecode runs between these writes, so no Ctrl-C, thread or fork can split them."""
    collections.deque(itertools.starmap(setattr, writes), maxlen=0)


def _word(address: int, index: int = 0) -> Any:
    return ctypes.c_size_t.from_address(address + index * _WORD)


def _field(kind: type, index: int) -> Any:
    return _word(id(kind) + _HEADER, index)


class _Passed(str):
    """A class's own `__module__` or `__doc__`, which lets each instance keep the one it had."""

    original: Any

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self.original.__get__(instance)

    def __set__(self, instance: Any, value: Any) -> None:
        self.original.__set__(instance, value)


def _subclass(base: Any) -> Any:
    members: Dict[str, Any] = {"__slots__": (), "__module__": "builtins"}
    members.update(__copy__=lambda self: self, __deepcopy__=lambda self, memo: self)
    for name in {"__module__", "__doc__"}.intersection(vars(base)):
        members[name] = _Passed("builtins")
        members[name].original = vars(base)[name]
    flags = _field(base, _FLAGS)
    flags.value |= _BASETYPE
    try:
        kind = type(base.__name__, (base,), members)
    finally:
        flags.value &= ~_BASETYPE
    _field(kind, _FLAGS).value |= base.__flags__ & _METHOD_DESCRIPTOR
    return kind


class Retyping:
    """Sends calls of chosen builtins to a Python function, whoever holds them.

    A builtin is given a subclass of its type, so it keeps its identity, hash and pickle. The
    subclass acts as its base until it gets a `__call__`, and that switches all its builtins.
    """

    def __init__(self) -> None:
        self._kinds = {base: _subclass(base) for base in BUILTIN_TYPES}
        self.retype: List[Write] = []
        self.restore: List[Write] = []
        # A C method binds to a new builtin, which would pass us by. A function's binding does not.
        fields = [(_field(self._kinds[base], _DESCR_GET), base) for base in METHOD_TYPES]
        as_function = _field(types.FunctionType, _DESCR_GET).value
        self._bind_to_us = [(field, "value", as_function) for field, _ in fields]
        self._bind_natively = [(f, "value", _field(base, _DESCR_GET).value) for f, base in fields]

    def add(self, builtin: Any) -> None:
        """The caller must keep `builtin` alive for good."""
        base = type(builtin)
        if base in self._kinds:
            kind, word = self._kinds[base], _word(id(builtin) + _HEADER, -1)
            # The garbage collector counts on each instance owning a reference to its class.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(kind))
            self.restore.append((word, "value", id(base)))
            self.retype.append((word, "value", id(kind)))

    def send_to(self, handlers: Optional[Mapping[Any, Callable[..., Any]]]) -> None:
        """`handlers[builtin]` gets each builtin's calls. With None they run natively."""
        write_all(self._bind_natively if handlers is None else self._bind_to_us)
        for kind in self._kinds.values():
            if handlers is not None:  # A property finds the handler with no frame of Python's.
                kind.__call__ = property(handlers.__getitem__)
            elif "__call__" in kind.__dict__:
                del kind.__call__


def native(builtin: Any) -> Callable[..., Any]:
    """A way to call the builtin's C code, whatever its type is at the time."""
    base = next(base for base in BUILTIN_TYPES if isinstance(builtin, base))
    return vars(base)["__call__"].__get__(builtin)


def item_slot(kind: type, method: str, as_sequence: bool = False) -> Any:
    """The pointer that `x[i]` or `x[i] = y` calls, in a class that Python made."""
    table = _field(kind, _AS_SEQUENCE if as_sequence else _AS_MAPPING).value
    return _word(table, _ITEM_SLOTS[method][as_sequence])


class _Indexable:
    __getitem__ = __setitem__ = None


def looking_up(method: str) -> int:
    """The value that makes an item slot look its method up by name, and not go straight to C."""
    return item_slot(_Indexable, method).value


@functools.lru_cache(maxsize=None)
def can_retype() -> bool:
    """The layout is read and compared before anything is written."""
    if sys.implementation.name != "cpython" or "t" in getattr(sys, "abiflags", ""):
        return False
    scratch, method = (0,).index, types.FunctionType
    slot_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)(
        ("PyType_GetSlot", ctypes.pythonapi)
    )
    binder = type("Binder", (), {"__get__": None})
    if (
        _word(id(scratch) + _HEADER, -1).value != id(type(scratch))
        or _field(method, _FLAGS).value != method.__flags__
        or _field(binder, _DESCR_GET).value != slot_of(binder, 54)  # Py_tp_descr_get
        or looking_up("__getitem__") != slot_of(_Indexable, 5)  # Py_mp_subscript
        or item_slot(_Indexable, "__getitem__", True).value != slot_of(_Indexable, 44)  # Py_sq_item
    ):
        return False
    trial = Retyping()
    trial.add(scratch)
    trial.send_to({scratch: lambda item: native(scratch)(item) + 1})
    try:
        write_all(trial.retype)
        return scratch(0) == 1
    finally:
        write_all(trial.restore)


class Truth:
    """An object that is true whenever `test()` is."""

    def __init__(self, test: Callable[[], Any]) -> None:
        self._test = test

    def __bool__(self) -> bool:
        return bool(self._test())


class _Slot(ctypes.Structure):
    _fields_ = [("number", ctypes.c_int), ("function", ctypes.c_void_p)]


class _TypeSpec(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("size", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    ]


_NB_BOOL, _TYPE_NAME = 9, b"fallbackguard.Truth"


def _with_bool_slot(function: Any) -> Any:
    new_type = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_TypeSpec))(
        ("PyType_FromSpec", ctypes.pythonapi)
    )
    slots = (_Slot * 2)(_Slot(_NB_BOOL, ctypes.cast(function, ctypes.c_void_p)), _Slot(0, None))
    return new_type(_TypeSpec(_TYPE_NAME, _HEADER, 0, 0, slots))()


@functools.lru_cache(maxsize=None)
def can_call_from_a_slot() -> bool:
    if sys.implementation.name != "cpython":
        return False
    zero, one = (ctypes.CFUNCTYPE(ctypes.c_int)(lambda n=n: n) for n in (0, 1))
    return bool(_with_bool_slot(one)) and not _with_bool_slot(zero)


def truth_of(function: Any) -> Any:
    """An object that is true when the C function `int function(void)` gives non-zero.

    Python calls the function directly, as the object's `__bool__`. A ctypes call at every op would
    take several times as long.
    """
    return _with_bool_slot(function) if can_call_from_a_slot() else Truth(function)
