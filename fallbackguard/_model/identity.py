"""Which op a guarded callable is: its name, and the settings that were bound into it."""

import functools
import gc
import inspect
from typing import Any, Iterator, Optional, Tuple

import torch

from .calls import option_words
from .ops import CallableOp, Function, Op

_PLAIN = (bool, int, float, str, type(None), torch.dtype)


def _settings(fn: Any, depth: int = 0) -> Iterator[Tuple[Any, Any]]:
    """What a partial, a closure or an object passes on to its kernels beside its arguments."""
    found: Any = []
    if isinstance(fn, functools.partial):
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
    for name, value in list(found):
        yield name, value
        if isinstance(value, dict) and len(value) < 20:
            yield from value.items()
        elif depth < 2 and not isinstance(value, (*_PLAIN, torch.Tensor)):
            yield from _settings(value, depth + 1)


def _fingerprint(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(item for item in value[:8] if type(item) in _PLAIN)
    if type(value) in _PLAIN:
        return value
    return (
        str(value.__qualname__)
        if inspect.isroutine(value) and hasattr(value, "__qualname__")
        else None
    )


def identify(fn: Any, name: Optional[str], twin: Optional[Function]) -> Op:
    inner: Any = fn.func if isinstance(fn, functools.partial) else fn
    inner = getattr(inner, "__func__", inner)
    own = getattr(inner, "__name__", None) or getattr(inner, "name", None) or type(inner).__name__
    where = getattr(inner, "__qualname__", str(own))
    if own == "apply" and inspect.isclass(getattr(fn, "__self__", None)):
        own = where = fn.__self__.__name__
    if "<lambda>" in where:
        where += f":{inner.__code__.co_firstlineno}"
    module = str(getattr(inner, "__module__", None) or "builtins")
    name = name or str(own)
    settings = [(str(key), value) for key, value in _settings(fn)]
    keywords = fn.keywords.items() if isinstance(fn, functools.partial) else ()
    return CallableOp(
        f"{module.partition('.')[0]}::{name}@{module}.{where}",
        fn,
        name=name,
        twin=twin,
        words=frozenset(option_words(keywords)),
        variant=tuple((key, _fingerprint(value)) for key, value in settings),
    )
