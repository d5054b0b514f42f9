"""Which op a guarded callable is: its name, and the settings that were bound into it."""

import functools
import gc
import inspect
import itertools
import types
import weakref
from typing import Any, Iterator, Optional, Tuple

import torch

from .calls import option_words
from .ops import Args, CallableOp, Function

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_OPAQUE: Any = (torch.Tensor, torch.nn.Module, *weakref.ProxyTypes)
_MOST_SETTINGS = 30  # Of each object.


def _settings(fn: Any, depth: int = 0) -> Iterator[Tuple[Any, Any]]:
    """What a partial, a closure or an object passes on to its kernels beside its arguments."""
    found: Any = []
    if type(fn) in (list, tuple, dict):
        items = fn.items() if type(fn) is dict else enumerate(fn)
        found = itertools.islice(items, _MOST_SETTINGS)
    elif isinstance(fn, functools.partial):
        found = [("func", fn.func), *fn.keywords.items()]
        found += [(f"bound{place}", value) for place, value in enumerate(fn.args)]
    elif inspect.ismethod(fn):
        found = getattr(fn.__self__, "__dict__", {}).items()
    elif inspect.isfunction(fn):
        cells = zip(fn.__code__.co_freevars, map(gc.get_referents, fn.__closure__ or ()))
        found = [(name, held[0]) for name, held in cells if held]
        found += [("defaults", fn.__defaults__), *(fn.__kwdefaults__ or {}).items()]
    elif not inspect.isclass(fn) and not inspect.ismodule(fn):
        found = getattr(fn, "__dict__", {}).items()
    for name, value in list(found)[:_MOST_SETTINGS]:
        yield name, value
        if depth < 3 and type(value) not in _PLAIN and not issubclass(type(value), _OPAQUE):
            yield from _settings(value, depth + 1)


def _fingerprint(value: Any) -> Any:
    """A stand for a setting in a hash, which does not keep the user's objects alive."""
    if type(value) in _PLAIN:
        return value
    if type(value) is types.FunctionType:
        return hash(value.__code__)
    if issubclass(type(value), torch.nn.Module):
        return hash(tuple(module.extra_repr() for module in value.modules()))
    return value.__name__ if issubclass(type(value), types.BuiltinFunctionType) else None


def _bound_objects(fn: Any) -> Args:
    """The objects that a partial, a method or a callable object is given at every call."""
    if isinstance(fn, functools.partial):
        return (*fn.args, *fn.keywords.values(), *_bound_objects(fn.func))
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    return () if inspect.isroutine(owner) or inspect.isclass(owner) else (owner,)


def _names(fn: Any) -> Tuple[str, str, str]:
    """The callable's own name, its module, and where in that module it is."""
    inner = fn.func if isinstance(fn, functools.partial) else fn
    inner = getattr(inner, "__func__", inner)
    own = getattr(inner, "__name__", None) or getattr(inner, "name", None) or type(inner).__name__
    where = getattr(inner, "__qualname__", str(own))
    if own == "apply" and inspect.isclass(getattr(fn, "__self__", None)):
        own = where = fn.__self__.__name__
    if "<lambda>" in where:  # A wrapper may have taken a lambda's name, and have no code.
        code = getattr(inner, "__code__", None) or getattr(inspect.unwrap(inner), "__code__", None)
        if code is not None:
            where += f":{code.co_firstlineno}"
    return str(own), str(getattr(inner, "__module__", None) or "builtins"), where


def identify(
    fn: Any,
    name: Optional[str],
    twin: Optional[Function],
    stand_in: Optional[Function],
) -> CallableOp:
    """The op for a guarded callable, given the `name=`, `cpu=` and `gpu=` of its guard."""
    own, module, where = _names(fn)
    name = name or own
    op = CallableOp(f"{module.partition('.')[0]}::{name}@{module}.{where}", fn, name)
    op.twin = twin
    op.stand_in = stand_in
    op.has_users_version = twin is not None
    op.bound = _bound_objects(fn)
    if isinstance(fn, functools.partial):
        op.words = frozenset(option_words(fn.keywords.items()))
    settings = itertools.islice(_settings(fn), 10 * _MOST_SETTINGS)
    op.variant = hash(tuple(_fingerprint(value) for _, value in settings))
    return op
