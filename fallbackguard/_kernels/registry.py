"""Twins, adapters and stand-ins, by their op's qualified name. Each is a pure function."""

import functools
import re
from typing import (
    Any,
    Callable,
    Dict,
    Hashable,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Sequence,
    TypeVar,
    Union,
)

from torch import Tensor

from .._compat.devices import is_thread_capturing
from .._compat.tensors import standalone
from .._cuda.captures import captures
from .._model import cures
from .._model.errors import Obstacle

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
Run = Callable[..., T]  # The op's own CPU kernel, as a CPU correction is given it.

# A stand-in works through its output in pieces of at most this many elements.
CHUNK = 2**22


def pieces(count: int, elements_each: int) -> Iterator[slice]:
    """Split `count` items into slices of at most CHUNK elements, but of one item at least."""
    step = max(1, CHUNK // max(1, elements_each))
    return (slice(start, start + step) for start in range(0, count, step))


_TABLES_IN_GRAPHS: Dict[int, object] = {}  # A graph reads them at each replay, so they stay.


def cached_table(make: Callable[..., T]) -> Callable[..., T]:
    """Cache a function that works out a stand-in's table on the CPU, and copies it to the GPU."""

    @functools.lru_cache(maxsize=64)
    def made(*key: Hashable) -> T:
        if is_thread_capturing():
            reason = "a CUDA graph is being captured, and its stand-in has not met this size yet"
            raise Obstacle(reason, cures.WARM_UP_ON_THE_GPU)
        return make(*key)

    @functools.wraps(make)
    def table(*key: Hashable) -> T:
        found = made(*key)
        if captures.running:
            _TABLES_IN_GRAPHS[id(found)] = found
        return found

    return table


class GpuSubstitute(NamedTuple):
    """An op written in other tensor ops. Both functions take the op's own arguments."""

    accepts: Callable[..., bool]  # Whether `compute` can handle the call. It launches no kernel.
    compute: Callable[..., Any]  # Returns the op's result, for a call that `accepts` has passed.


# `twin(device, *args)` does on the CPU what the op does on that device. It may return
# NotImplemented, to leave this call to the op's own CPU kernel.
CPU_SUBSTITUTES: Dict[str, Callable[..., Any]] = {}
# `adapter(run, *args)` corrects what `run`, the op's own CPU kernel, gives.
CPU_CORRECTIONS: Dict[str, Callable[..., Any]] = {}
GPU_SUBSTITUTES: Dict[str, GpuSubstitute] = {}
# A family is a pybind11 module that has twins. This table gives, by the namespace that we give the
# family, how many arguments each function takes. The module's own name is often just `_ext`.
KNOWN_EXTENSIONS: Dict[str, Dict[str, int]] = {}


def _add(table: Dict[str, Any], qualified: Sequence[str], entry: object) -> None:
    for name in qualified:
        if name in table:
            raise ValueError(f"{name} is registered twice")
        table[name] = entry


def cpu_substitute(*qualified: str) -> Callable[[F], F]:
    """Return a decorator that registers `fn(device, *args)` as these ops' CPU substitute."""

    def register(fn: F) -> F:
        _add(CPU_SUBSTITUTES, qualified, fn)
        return fn

    return register


def cpu_correction(*qualified: str) -> Callable[[F], F]:
    """Return a decorator that registers `fn(run, *args)` as these ops' CPU correction."""

    def register(fn: F) -> F:
        _add(CPU_CORRECTIONS, qualified, fn)
        return fn

    return register


def _any_call(*args: Any, **kwargs: Any) -> bool:
    return True


def gpu_substitute(*qualified: str, accepts: Callable[..., bool] = _any_call) -> Callable[[F], F]:
    """Return a decorator that registers `fn(*args)` as these ops' GPU substitute.

    `fn` is given only the calls for which `accepts(*args)` is true, which by default is all.
    """

    def register(fn: F) -> F:
        _add(GPU_SUBSTITUTES, qualified, GpuSubstitute(accepts, fn))
        return fn

    return register


def recognise(docstrings: Dict[str, str]) -> Optional[str]:
    """Return the family that has just these functions, or None.

    The functions' arguments are counted in their docstrings, where pybind11 lists them.
    """
    counts = {name: len(re.findall(r"\barg\d+:", doc)) for name, doc in docstrings.items()}
    return next((family for family, known in KNOWN_EXTENSIONS.items() if known == counts), None)


def _as_no_views(result: Union[Tensor, List[Tensor]]) -> Union[Tensor, List[Tensor]]:
    """Return the result as tensors that are not views.

    torch forbids changing in place a view that a custom Function has returned.
    """
    if isinstance(result, list):
        return [standalone(tensor) for tensor in result]
    return standalone(result)


def in_plain_ops(family: str, arguments: int = 0) -> Callable[[F], F]:
    """Register a function of a family, which works on any device, as its twin and its stand-in.

    A function that takes `*args` must say in `arguments` how many the extension's function takes.
    """

    def register(fn: F) -> F:
        qualified = f"{family}::{fn.__name__}"
        KNOWN_EXTENSIONS.setdefault(family, {})[fn.__name__] = arguments or fn.__code__.co_argcount
        cpu_substitute(qualified)(lambda device, *args: fn(*args))
        gpu_substitute(qualified)(lambda *args: _as_no_views(fn(*args)))
        return fn

    return register
