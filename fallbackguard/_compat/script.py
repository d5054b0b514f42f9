"""TorchScript."""

import sys
from typing import Any, Dict, List

import torch

_C: Any = torch._C


def script_builtins() -> Dict[int, str]:
    """TorchScript's table from a function's id to its op."""
    home: Any = getattr(torch.jit, "_builtins", torch.jit)
    return getattr(home, "_get_builtin_table", dict)()


def script_classes() -> List[type]:
    """The classes whose instances run scripted code. Before torch 1.4 we leave them alone."""
    return [_C.ScriptFunction, _C.ScriptMethod] if hasattr(_C, "ScriptFunction") else []


def script_owner(method: Any) -> Any:
    if hasattr(method, "owner"):
        return method.owner
    frame: Any = sys._getframe()
    while frame is not None:  # Old torch does not say, but the module is among our callers.
        module = frame.f_locals.get("self")
        if isinstance(module, torch.jit.ScriptModule):
            inner = vars(module).get("_actual_script_module", module)
            if vars(inner).get(method.name) is method:
                return inner._c
        frame = frame.f_back
    return None


def script_attribute(owner: Any, name: str) -> Any:
    value = owner.getattr(name)
    return value._c if issubclass(type(value), torch.jit.ScriptModule) else value
