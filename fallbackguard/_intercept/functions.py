"""Patches on torch's C functions and tensor methods.

Only these leaves are patched. Python functions such as `F.interpolate` look them up at each call,
so it does not matter when those were imported, and TorchScript still compiles their source.
"""

import copyreg
import gc
import itertools
import re
import sys
import types
from typing import Any, Dict, Iterator, List, Tuple

import torch

from .. import _compat
from .._model.names import OPERATOR_METHODS, op_name
from .._model.ops import TORCH, Op
from . import backward, placement, slots, wrappers
from . import isolation as retry
from .patches import Patches

# These launch nothing, and models call many of them very often.
_NO_KERNEL = re.compile(
    r"(size|dim|ndimension|numel|nelement|stride|storage_offset|element_size|data_ptr|get_device"
    r"|view|view_as|view_as_(real|complex)|real|imag|t_?|transpose_?|permute|(un)?squeeze_?|expand"
    r"|expand_as|detach_?|as_strided_?|as_subclass|select|narrow|unbind|split|split_with_sizes"
    r"|chunk|requires_grad_|retain_grad|resize_|resize_as_|set_|swap(axes|dims)_|new|numpy"
    r"|from_numpy|frombuffer|from_file|apply_|map2?_|record_stream|pin_memory|untyped_storage"
    r"|storage|has_names|rename_?|result_type|promote_types|can_cast|empty.*|new_empty.*|range"
    r"|_?values|_?indices|_nnz|sparse_dim|dense_dim|_base|_parse_to|_neg_view|_coalesced_"
    r"|_?is_(?!coalesced).*|sym_.*|_sym_.*|_functional.*|_(to|from)_functional.*|_make_.*"
    r"|_(un)?pack_dual|_has_.*|_use_.*|_assert.*|_enable.*|_disable.*|_sync|_view_func.*"
    r"|_rev_view_func.*|_fix_weakref|_clear_.*|_nested_get.*|_(add|remove)_batch_dim|_dtensor.*)$"
)
_NAMESPACES = ("_nn", "_fft", "_linalg", "_special", "_sparse")
_BUILTINS = (types.BuiltinFunctionType, type(str.join))

_by_id: Dict[int, Any] = {}  # A builtin's id -> its wrapper.
_namespaces: List[Dict[str, Any]] = []
_sizes: List[int] = []  # Theirs, when they were last scanned.
_modules: Dict[str, Any] = {}
_found: set = set()


def _launchers(owner: Any) -> Iterator[Tuple[str, Any]]:
    for name in dir(owner):
        if not name.startswith("__") and not _NO_KERNEL.match(name):
            value = getattr(owner, name)
            if type(value) in _BUILTINS:
                yield name, value


def _wrap(original: Any, name: str, home: str = "") -> Any:
    op = Op(f"aten::{op_name(name)}", original, TORCH)
    return wrappers.patch(original, retry.fast_path(op), name, home)


def _find_in_torch(patches: Patches) -> None:
    owners = [(_compat.functions, "")] + [(getattr(torch._C, n, None), n) for n in _NAMESPACES]
    for owner, home in owners:
        for name, builtin in _launchers(owner):
            _by_id[id(builtin)] = placement.function_patches.get(name) or _wrap(builtin, name, home)
    _namespaces.append(vars(torch._C._nn))

    # torch's Python code also reaches the builtins through `_VF`, and through their read-only home.
    wrapped = {name: _by_id[id(builtin)] for name, builtin in _launchers(_compat.functions)}
    forwarder = sys.modules.get("torch._VF") or sys.modules["torch.nn._VF"]
    twin = types.ModuleType("_VariableFunctions")
    names = [name for name in dir(_compat.functions) if not hasattr(twin, name)]
    vars(twin).update(
        {name: wrapped.get(name) or getattr(_compat.functions, name) for name in names}
    )
    patches.entry(vars(torch._C), "_VariableFunctions", twin)
    patches.entry(vars(forwarder), "vf", twin)
    _namespaces.append(getattr(torch.nn.modules.rnn, "_rnn_impls", {}))

    # Straight into the class's dict, which is several times quicker than setattr. The operators
    # follow through setattr, and that makes Python drop what it has cached about the class.
    (methods,) = gc.get_referents(vars(torch.Tensor))
    names = [name for name, _ in _launchers(torch.Tensor)]
    for name in names + [name for name in OPERATOR_METHODS if hasattr(torch.Tensor, name)]:
        if name not in placement.METHODS:
            patch = wrappers.as_method(_wrap(getattr(torch.Tensor, name), name))
            if name in OPERATOR_METHODS:
                patches.attribute(torch.Tensor, name, patch)
            else:
                patches.entry(methods, name, patch)
    slots.keep_tensors_unlike_sequences(patches)
    patches.entry(copyreg.dispatch_table, types.BuiltinFunctionType, wrappers.reduce_builtin)  # type: ignore[attr-defined]
    backward.add_to(patches)


def _find(patches: Patches) -> None:
    """Find the builtins in every module's globals, `from torch import cat` included."""
    if not _by_id:
        _find_in_torch(patches)
    if len(sys.modules) != len(_modules):
        for name, module in list(sys.modules.items()):
            if _modules.get(name) is not module and _may_bind_early(name, module):
                _namespaces.append(types.ModuleType.__getattribute__(module, "__dict__"))
        _modules.clear()
        _modules.update(sys.modules)
    sizes = list(map(len, _namespaces))
    if sizes == _sizes:
        return
    for namespace, size, before in itertools.zip_longest(_namespaces, sizes, _sizes):
        if size != before:
            for name, value in list(namespace.items()):
                site = (id(namespace), name, id(value))
                if id(value) in _by_id and site not in _found:
                    _found.add(site)
                    if not (namespace is vars(torch) and name in placement.function_patches):
                        patches.entry(namespace, name, _by_id[id(value)])
    _sizes[:] = sizes


def _may_bind_early(name: str, module: Any) -> bool:
    if not issubclass(type(module), types.ModuleType):
        return False
    # torch's private modules keep builtins to compare with, not to call.
    package = name.partition(".")[0]
    return not name.startswith("torch._") and package not in (
        "fallbackguard",
        "sympy",
        "scipy",
        "numpy",
    )


patches = Patches(_find)
