"""Every trick that depends on how CPython lays out its objects.

Each trick is tried on a scratch object first. Its callers have a slower way for when that fails.
"""

import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import operator
import sys
import types
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterable, Iterator, List, Optional, Tuple

from .locks import ProcessLock

if TYPE_CHECKING:
    from _ctypes import CFuncPtr

Write = Tuple[object, str, object]  # The arguments of a `setattr`.

_WORD = ctypes.sizeof(ctypes.c_void_p)
_HEADER = object.__basicsize__  # The size of PyObject, whose last word points to the object's type.

# The places of PyTypeObject's fields, in words after the header.
_AS_SEQUENCE = 11  # tp_as_sequence, which points to a table of functions.
_AS_MAPPING = 12  # tp_as_mapping, which points to another.
_FLAGS = 19  # tp_flags
_DESCR_GET = 32  # tp_descr_get, which is `__get__`.

# The places of the item functions in those two tables, in words.
_SEQUENCE_SLOTS = {"__getitem__": 3, "__setitem__": 5}  # sq_item and sq_ass_item
_MAPPING_SLOTS = {"__getitem__": 1, "__setitem__": 2}  # mp_subscript and mp_ass_subscript

# Bits of tp_flags.
_IMMUTABLE = 1 << 8  # From Python 3.10, the type's attributes cannot be set.
_HEAPTYPE = 1 << 9  # Python made the type. Before 3.10, only such a type's can.
_BASETYPE = 1 << 10  # The type may be subclassed.
_METHOD_DESCRIPTOR = 1 << 17  # `x.method()` may skip binding, and pass x as the first argument.

# The numbers by which the stable C API names slots, from typeslots.h.
_PY_MP_SUBSCRIPT = 5
_PY_NB_BOOL = 9
_PY_SQ_ITEM = 44
_PY_TP_DESCR_GET = 54

_MONITORING: Any = getattr(sys, "monitoring", None)

METHOD_TYPES = (type(str.join), type(object.__init__))
BUILTIN_TYPES = (types.BuiltinFunctionType, *METHOD_TYPES)


def has_profiler() -> bool:
    """Whether a profiler is running. From Python 3.12, cProfile sets no profile function."""
    if sys.getprofile() is not None:
        return True
    return _MONITORING is not None and _MONITORING.get_tool(_MONITORING.PROFILER_ID) is not None


def write_all(writes: Iterable[Write]) -> None:
    """Make all the writes as one step.

    No bytecode runs between them, so no other thread or fork sees only some of them.
    """
    collections.deque(itertools.starmap(setattr, writes), maxlen=0)


def _word(address: int, index: int = 0) -> ctypes.c_size_t:
    """Return the word of memory `index` words after an address. Its `value` can be set."""
    return ctypes.c_size_t.from_address(address + index * _WORD)


def _field(kind: type, index: int) -> ctypes.c_size_t:
    """One field of a type's PyTypeObject."""
    return _word(id(kind) + _HEADER, index)


def _type_pointer(instance: object) -> ctypes.c_size_t:
    """Return the word that says which type an object has: its ob_type."""
    return _word(id(instance) + _HEADER, -1)


class _Passed(str):
    """A class's own `__module__` or `__doc__`, which lets each instance keep the one it had."""

    original: Any  # The base class's descriptor.

    def __get__(self, instance: object, owner: Optional[type] = None) -> object:
        return self if instance is None else self.original.__get__(instance)

    def __set__(self, instance: object, value: object) -> None:
        self.original.__set__(instance, value)


class _EqualToBase(type):
    """A class that equals its base, so that a table of types, such as PyYAML's, finds it."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


def _subclass(base: type) -> type:
    """Make a subclass that passes for a builtin type, though the type forbids subclasses."""
    members: Dict[str, object] = {"__slots__": (), "__module__": "builtins"}
    members.update(__copy__=lambda self: self, __deepcopy__=lambda self, memo: self)
    for name in {"__module__", "__doc__"}.intersection(vars(base)):
        passed = _Passed("builtins")
        passed.original = vars(base)[name]
        members[name] = passed
    flags = _field(base, _FLAGS)
    flags.value |= _BASETYPE
    try:
        kind = _EqualToBase(base.__name__, (base,), members)
    finally:
        flags.value &= ~_BASETYPE
    _field(kind, _FLAGS).value |= base.__flags__ & _METHOD_DESCRIPTOR
    return kind


@contextlib.contextmanager
def writable(kind: Any) -> Iterator[None]:
    """Let the attributes of a class that C code has made be set, for a `with` block."""
    flags, has_collector = _field(kind, _FLAGS), gc.isenabled()
    flipped = flags.value & _IMMUTABLE if sys.version_info >= (3, 10) else ~flags.value & _HEAPTYPE
    gc.disable()  # The collector would take a heap type for one of its own objects.
    flags.value ^= flipped
    try:
        yield
    finally:
        flags.value ^= flipped
        if has_collector:
            gc.enable()


class Retyping:
    """Sends calls of chosen builtins to a Python function, whoever holds them.

    A builtin is given a subclass of its type, so it keeps its identity, hash and pickle. The
    subclass acts as its base until it gets a `__call__`, and that switches all its builtins.
    """

    def __init__(self) -> None:
        self._kinds: Dict[type, Any] = {base: _subclass(base) for base in BUILTIN_TYPES}
        self.retype: List[Write] = []  # The writes that give each added builtin its subclass.
        self.restore: List[Write] = []  # The writes that give each its own type back.
        # A C method binds to a new builtin, which would pass us by. A Python function does not.
        bind_as_function = _field(types.FunctionType, _DESCR_GET).value
        self._bind_to_us: List[Write] = []
        self._bind_natively: List[Write] = []
        for base in METHOD_TYPES:
            binder = _field(self._kinds[base], _DESCR_GET)
            self._bind_to_us.append((binder, "value", bind_as_function))
            self._bind_natively.append((binder, "value", _field(base, _DESCR_GET).value))

    def add(self, builtin: object) -> None:
        """Add a builtin to `retype` and `restore`. The caller must keep it alive for good."""
        base = type(builtin)
        if any(base is each for each in BUILTIN_TYPES):
            kind = self._kinds[base]
            pointer = _type_pointer(builtin)
            # The garbage collector counts on each instance owning a reference to its class.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(kind))
            self.restore.append((pointer, "value", id(base)))
            self.retype.append((pointer, "value", id(kind)))

    def send_to(self, handler_of: Optional[Callable[[Any], Any]], binds: bool = True) -> None:
        """Send each builtin's calls to `handler_of(builtin)` or, with None, to its own C code.

        Without `binds`, a method that is bound meanwhile keeps to its C code.
        """
        write_all(self._bind_to_us if handler_of is not None and binds else self._bind_natively)
        for kind in self._kinds.values():
            if handler_of is not None:  # A property needs no frame of Python's to find the handler.
                kind.__call__ = property(handler_of)
            elif "__call__" in kind.__dict__:
                del kind.__call__


@functools.lru_cache(maxsize=None)
def _interpreter_function(name: str) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.py_object)((name, ctypes.pythonapi))


def _new_object(function: str, *arguments: ctypes.c_void_p) -> Callable[..., Any]:
    """Return the builtin that one of the interpreter's functions makes from these addresses."""
    made: Callable[..., Any] = _interpreter_function(function)(*arguments)
    return made


def native(builtin: Any) -> Callable[..., Any]:
    """Return a way to call the builtin's C code, whatever its type is at the time."""
    if can_retype():
        return _copy_of(builtin)
    call: Callable[..., Any] = builtin  # Then its type never changes.
    return call


def _copy_of(builtin: Any) -> Callable[..., Any]:
    """Make a second builtin of the same C function, which a profiler lists as the first."""
    fields = [ctypes.c_void_p(_word(id(builtin) + _HEADER, index).value) for index in range(4)]
    if isinstance(builtin, types.BuiltinFunctionType):  # Fields: m_ml, m_self, m_module.
        return _new_object("PyCFunction_NewEx", *fields[:3])
    if isinstance(builtin, METHOD_TYPES[0]):  # Fields: d_type, d_name, d_qualname, d_method.
        return _new_object("PyDescr_NewMethod", fields[0], fields[3])
    call: Callable[..., Any] = vars(METHOD_TYPES[1])["__call__"].__get__(builtin)
    return call


def item_slot(kind: type, method: str, as_sequence: bool = False) -> ctypes.c_size_t:
    """Return the pointer that `x[i]` or `x[i] = y` calls, in a class that Python made."""
    if as_sequence:
        return _word(_field(kind, _AS_SEQUENCE).value, _SEQUENCE_SLOTS[method])
    return _word(_field(kind, _AS_MAPPING).value, _MAPPING_SLOTS[method])


class _Indexable:
    """A class whose item slots Python has filled with its own look-up functions."""

    __getitem__ = __setitem__ = None


def looking_up(method: str) -> int:
    """Return the value that has an item slot look its method up, and not go straight to C."""
    return item_slot(_Indexable, method).value


def _has_known_layout(builtin: object) -> bool:
    """Whether each place that we write to holds what the interpreter says that it holds."""
    slot_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_int)(
        ("PyType_GetSlot", ctypes.pythonapi)
    )
    binder = type("Binder", (), {"__get__": None})
    # The item slots come last, since they are reached through a pointer that may not be one.
    return bool(
        _type_pointer(builtin).value == id(type(builtin))
        and _field(types.FunctionType, _FLAGS).value == types.FunctionType.__flags__
        and _field(binder, _DESCR_GET).value == slot_of(binder, _PY_TP_DESCR_GET)
        and looking_up("__getitem__") == slot_of(_Indexable, _PY_MP_SUBSCRIPT)
        and item_slot(_Indexable, "__getitem__", True).value == slot_of(_Indexable, _PY_SQ_ITEM)
    )


@functools.lru_cache(maxsize=None)
def can_retype() -> bool:
    """Whether `Retyping` works on this interpreter.

    The layout is read and compared before anything is written.
    """
    is_free_threaded = "t" in getattr(sys, "abiflags", "")
    if sys.implementation.name != "cpython" or is_free_threaded:
        return False
    scratch = (0,).index
    if not _has_known_layout(scratch):
        return False
    trial = Retyping()
    trial.add(scratch)
    own = _copy_of(scratch)
    trial.send_to(lambda builtin: lambda item: own(item) + _copy_of(tuple.index)((0,), item) + 1)
    try:
        write_all(trial.retype)
        return scratch(0) == 1
    finally:
        write_all(trial.restore)


class LazyBool:
    """An object that is true whenever `test()` is."""

    def __init__(self, test: Callable[[], object]) -> None:
        self._test = test

    def __bool__(self) -> bool:
        return bool(self._test())


class _TypeSlot(ctypes.Structure):
    """PyType_Slot: one C function of a new type."""

    _fields_ = [("number", ctypes.c_int), ("function", ctypes.c_void_p)]


class _TypeSpec(ctypes.Structure):
    """PyType_Spec: the description of a new type. An empty slot ends `slots`."""

    _fields_ = [
        ("name", ctypes.c_char_p),
        ("size", ctypes.c_int),
        ("item_size", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_TypeSlot)),
    ]


# A type may keep a pointer to its name, so the name must live on.
_TYPE_NAME = b"fallbackguard.LazyBool"


def _with_bool_slot(function: "CFuncPtr") -> object:
    """Return an instance of a new type whose `__bool__` is this C function."""
    new_type = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_TypeSpec))(
        ("PyType_FromSpec", ctypes.pythonapi)
    )
    bool_slot = _TypeSlot(_PY_NB_BOOL, ctypes.cast(function, ctypes.c_void_p))
    slots = (_TypeSlot * 2)(bool_slot, _TypeSlot(0, None))
    kind = new_type(_TypeSpec(name=_TYPE_NAME, size=_HEADER, item_size=0, flags=0, slots=slots))
    return kind()


@functools.lru_cache(maxsize=None)
def can_call_from_a_slot() -> bool:
    """Whether a C function can be used as `__bool__` on this interpreter."""
    if sys.implementation.name != "cpython":
        return False
    zero = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    one = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 1)
    return bool(_with_bool_slot(one)) and not _with_bool_slot(zero)


def lazy_bool_of(function: "CFuncPtr") -> object:
    """Return an object that is true when the C function `int function(void)` gives non-zero.

    Python calls the function directly, as the object's `__bool__`. A ctypes call at every op would
    take several times as long.
    """
    return _with_bool_slot(function) if can_call_from_a_slot() else LazyBool(function)


def instances_of(kind: type) -> List[Any]:
    """List the instances of the class and its subclasses. No code of theirs is run.

    While a list of all objects lives, another thread that is building a tuple gets a SystemError.
    So the list is made, sifted and dropped in one call of C, which lets no other thread in.
    """
    everything: List[Any] = []
    found: List[Any] = []
    # The iterators below do nothing until a step reads them.
    listing = itertools.chain.from_iterable(itertools.starmap(gc.get_objects, [()]))
    matches = map(functools.partial(type.__subclasscheck__, kind), map(type, everything))
    steps = [
        functools.partial(everything.extend, listing),
        functools.partial(found.extend, itertools.compress(everything, matches)),
        everything.clear,
    ]
    list(map(operator.methodcaller("__call__"), steps))
    return found


class _RecursionRoom:
    """The frames that we have added to Python's recursion limit, to make up for our own."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._frames = 0

    def make(self, frames: int) -> None:
        """Keep the recursion limit this many frames higher than the program set it."""
        if frames != self._frames:
            # A limit that this thread is already past cannot be set. A later call sets it.
            with self._lock(), contextlib.suppress(RecursionError):
                sys.setrecursionlimit(sys.getrecursionlimit() - self._frames + frames)
                self._frames = frames


make_room = _RecursionRoom().make
