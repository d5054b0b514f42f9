"""Where torch keeps its C functions."""

import sys
from typing import Any, List, Optional

import torch

from .dispatch import ops_are_builtins
from .features import probe

_C: Any = torch._C
TENSOR_BASE: type = probe("_C.TensorBase") or _C._TensorBase
FUNCTIONS: Any = _C._VariableFunctions  # Most of `torch.*`. Only `dir` lists its names.
NN_FUNCTIONS: Any = _C._nn
OpNamespace: type = torch._ops._OpNamespace  # The class of `torch.ops.aten` and its kin.
_MODULES = [probe(f"_C.{name}") for name in ("_linalg", "_special", "_sparse")]
_FFT = probe("_C._fft")


def torch_namespaces() -> List[Any]:
    """List the classes and modules that hold torch's own builtins."""
    namespaces = [TENSOR_BASE, FUNCTIONS, NN_FUNCTIONS, *_MODULES]
    # In torch 1.7, a later `import torch.fft` would reject the new type of its functions.
    if not callable(getattr(torch, "fft", None)):
        namespaces.append(_FFT)
    return [namespace for namespace in namespaces if namespace is not None]


def op_namespaces() -> List[Any]:
    """List the namespaces of `torch.ops`, on a torch whose ops are builtins."""
    if not ops_are_builtins():
        return []
    return [value for value in list(vars(torch.ops).values()) if isinstance(value, OpNamespace)]


def public_namespaces() -> List[Optional[Any]]:
    """List the modules and classes under which programs find torch's builtins."""
    return [torch, torch.nn.functional, sys.modules.get("torch._VF"), torch.Tensor]


def is_function_name(name: str) -> bool:
    """Whether torch has a function or a tensor method of this name."""
    return any(hasattr(namespace, name) for namespace in (FUNCTIONS, NN_FUNCTIONS, TENSOR_BASE))
