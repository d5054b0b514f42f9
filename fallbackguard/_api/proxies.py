"""What `guard` returns: objects that pass for the function or the module inside them."""

import copy
import functools
import inspect
import operator
import sys
from typing import Any, Callable, Dict, Tuple

import torch
import wrapt

from .._compat.compiler import hide_from_compiler, pausing_compiler
from .._core.ops import Args, Function, Kwargs

ModuleCall = Callable[[Function, Args, Kwargs], Any]  # Calls a module or one of its methods.

# Methods that return the module itself. `guard(model).eval()` must stay guarded.
_CHAINING = frozenset(
    "apply bfloat16 cpu cuda double eval float half requires_grad_ share_memory to to_empty train "
    "type".split()
)


class Rebuilder:
    """Guards another target with the same options, as a copy or a pickle of a guard needs."""

    is_forced = False

    def __call__(self, target: Any) -> Any:
        raise NotImplementedError

    def reduce(self, target: Any) -> Tuple[Function, Args]:
        raise NotImplementedError


def is_resumable(fn: object) -> bool:
    """Return whether `fn` is a generator function or a coroutine function."""
    checks = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    return any(check(fn) for check in checks)


def is_own_method(name: str) -> bool:
    """Return whether a module's method of this name is the user's, such as `training_step`."""
    return not name.startswith("__") and not hasattr(torch.nn.Module, name)


class _Copyable:
    """Makes a copy of a proxy a guard of a copy."""

    __slots__ = ()  # A __dict__ of its own would hide the one that wrapt forwards.
    __wrapped__: Any
    _self_recipe: Rebuilder

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __copy__(self) -> Any:
        return self._self_recipe(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: Dict[int, Any]) -> Any:
        inner = copy.deepcopy(self.__wrapped__, memo)
        return self if inner is self.__wrapped__ else self._self_recipe(inner)


class _BoundGuarded(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    """A guarded method, once it has been looked up on its object or class."""

    _torchdynamo_disable = True

    def __reduce_ex__(self, protocol: Any) -> Any:
        owner = self._self_instance
        if owner is None:
            owner = getattr(self.__wrapped__, "__self__", None)
        if owner is None:
            class_name = self.__qualname__.rpartition(".")[0]
            owner = operator.attrgetter(class_name)(sys.modules[self.__wrapped__.__module__])
        return getattr, (owner, self.__name__)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Dict[int, Any]) -> Any:
        owner = self._self_instance
        return self if owner is None else getattr(copy.deepcopy(owner, memo), self.__name__)


class Guarded(_Copyable, wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """A guarded function or method, which passes for the one that it wraps."""

    __bound_function_wrapper__ = _BoundGuarded
    _torchdynamo_disable = True  # Or torch.compile would trace the function, and drop its guard.

    def __init__(self, fn: Any, recipe: Rebuilder, call: Callable[..., Any]) -> None:
        super().__init__(fn, pausing_compiler(call))
        self._self_recipe = recipe

    def __prepare_scriptable__(self) -> Any:
        if self._self_recipe.is_forced:
            raise TypeError("a script would drop a guard's force=True: script its substitute")
        return self.__wrapped__

    def __reduce_ex__(self, protocol: Any) -> Any:
        try:  # Used as a decorator, the guard has taken the function's name.
            module = sys.modules[self.__wrapped__.__module__]
            if operator.attrgetter(self.__qualname__)(module) is self:
                return self.__qualname__
        except (AttributeError, KeyError):
            pass
        return self._self_recipe.reduce(self.__wrapped__)


class _NeverBound(Guarded):
    """A guard of what Python does not bind to an instance, such as a builtin or a bound method."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self


def guarded_function(fn: Any, recipe: Rebuilder, call: Callable[..., Any]) -> Guarded:
    """Return the proxy for a function. torch.compile cannot trace wrapt's `__get__` from ours."""
    binds = hasattr(type(fn), "__get__") and not inspect.ismethod(fn)
    return (Guarded if binds else _NeverBound)(fn, recipe, call)


class GuardedModule(_Copyable, wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A guarded module. The module itself is unchanged, and so is its state dict."""

    def __init__(self, module: torch.nn.Module, recipe: Rebuilder, call: ModuleCall) -> None:
        super().__init__(module)
        self._self_recipe = recipe
        self._self_call = pausing_compiler(call)

    def __call__(*args: Any, **kwargs: Any) -> Any:
        return args[0]._self_call(args[0].__wrapped__, args[1:], kwargs)

    def __getattr__(self, name: str) -> Any:
        """Return the module's attribute. A method that runs or returns the module stays guarded."""
        module = self.__wrapped__
        found = getattr(module, name)
        # DataParallel copies what `modules()` gives, so the guard must be among them.
        if name == "_replicate_for_data_parallel":
            return lambda: self._self_recipe(found())
        if name == "modules":
            return lambda: (self if each is module else each for each in found())
        if name == "named_modules":
            return lambda *args, **kwargs: (
                (path, self if each is module else each) for path, each in found(*args, **kwargs)
            )
        if name in _CHAINING:

            @functools.wraps(found)
            def chained(*args: Any, **kwargs: Any) -> Any:
                result = found(*args, **kwargs)
                return self if result is module else result

            return chained
        if name != "forward" and not (inspect.ismethod(found) and is_own_method(name)):
            return found
        if is_resumable(found):
            return self._self_recipe(found)
        return functools.wraps(found)(lambda *args, **kwargs: self._self_call(found, args, kwargs))

    def __prepare_scriptable__(self) -> Any:
        return self.__wrapped__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._self_recipe.reduce(self.__wrapped__)


class _EqualToModuleClass(type(GuardedModule)):  # type: ignore[misc]
    """Makes a proxy's class equal to its module's, for tools that look a layer up by its type."""

    _module_class: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._module_class

    def __hash__(cls) -> int:
        return hash(cls._module_class)


@functools.lru_cache(maxsize=None)
def proxy_class(module_class: type) -> Any:
    """Return the subclass of `GuardedModule` for modules of this class."""
    fields = {"_module_class": module_class}
    return _EqualToModuleClass(f"Guarded{module_class.__name__}", (GuardedModule,), fields)


hide_from_compiler(GuardedModule.__call__, with_callees=False)
