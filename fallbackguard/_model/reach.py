"""What a piece of Python code can reach: through closures, globals, modules and classes too."""

import functools
import gc
import inspect
import types
from typing import Any, Iterator, Set

import torch

from . import containers
from .containers import Entries

MOST_ENTRIES = 50_000
_LIBRARIES = ("builtins", "torch", "numpy", "fallbackguard")  # They keep no state of the program's.


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _is_the_program_s(module_name: object) -> bool:
    return str(module_name).partition(".")[0] not in _LIBRARIES


def _named_in(namespace: object, names: Set[str]) -> Entries:
    """Those attributes of a Python module or a class that some code names."""
    if isinstance(namespace, types.ModuleType):
        is_ours = _is_the_program_s(vars(namespace).get("__name__"))
    else:
        is_ours = isinstance(namespace, type) and _is_the_program_s(namespace.__module__)
    if not is_ours:
        return []
    fields = vars(namespace)
    return [((id(namespace), name), fields[name]) for name in names if name in fields]


def _variables_of(function: types.FunctionType) -> Entries:
    """The function's defaults, its closure, the globals that it names, and their named parts."""
    if not _is_the_program_s(function.__module__):
        return [("wrapped", vars(function).get("__wrapped__"))]
    code, known = function.__code__, function.__globals__
    names = set(_names_in(code))
    found: Entries = [(name, known[name]) for name in names if name in known]
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        found += [(name, value) for value in gc.get_referents(cell)]  # An empty cell has none.
    for _, value in found[:]:
        found += _named_in(value, names)
    return [*found, (0, function.__defaults__), (1, function.__kwdefaults__)]


def forward_of(module: torch.nn.Module) -> object:
    """The `forward` of the module's class. A scripted module's would raise if it were asked for."""
    return inspect.getattr_static(type(module), "forward", None)


def entries(value: Any) -> Entries:
    """What the value holds. Unlike `containers.entries`, this looks into code and models too."""
    if isinstance(value, torch.nn.Module):
        return [*vars(value).items(), (0, forward_of(value))]
    if isinstance(value, types.MethodType):
        return [(0, value.__self__), (1, value.__func__)]
    if isinstance(value, types.FunctionType):
        return _variables_of(value)
    if isinstance(value, functools.partial):
        return [(0, value.func), (1, value.args), (2, value.keywords)]
    if isinstance(value, (list, tuple, dict, set)) and len(value) > MOST_ENTRIES:
        return []
    return containers.entries(value) or []
