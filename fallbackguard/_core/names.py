"""Every translation between names: torch's, autograd's, the user's and the report's.

The command line imports this module before it loads torch.
"""

import functools
import inspect
import re
from typing import Any, List, NamedTuple, Optional, Tuple

_OPERATORS = {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "getitem": "index",
    "setitem": "index_put_",
    "bool": "item",
    "int": "item",
    "float": "item",
    "index": "item",
}
# `1 - x` ends in `rsub`. The others are one builtin under several names.
_ALIASES = {"rsub": "sub", "dsmm": "mm", "spmm": "mm", "hsmm": "hspmm", "saddmm": "sspaddmm"}
_BINARY = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift".split()
OPERATOR_METHODS = tuple(
    f"__{name}__"
    for name in [side + op for op in _BINARY for side in ("", "r", "i")]
    + "eq ne lt le gt ge neg abs invert getitem setitem bool int float index".split()
)

_RESIZES = tuple(
    f"upsample_{mode}"
    for mode in "nearest1d nearest2d nearest3d linear1d bilinear2d bicubic2d trilinear3d".split()
) + ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")

# Python functions that users know, and the ops that they end in.
_ENDS_IN = {
    "interpolate": _RESIZES,
    "upsample": _RESIZES,
    "unfold": ("im2col",),
    "fold": ("col2im",),
    "grid_sample": ("grid_sampler",),
    "cross_entropy": ("cross_entropy_loss",),
    "max_pool2d": ("max_pool2d_with_indices",),
    "max_pool3d": ("max_pool3d_with_indices",),
    "radius_graph": ("radius",),
    "knn_graph": ("knn",),
    "grid_cluster": ("grid",),
    "graclus_cluster": ("graclus",),
}

# Autograd nodes that are named after an inner op, and what the user called.
_MADE_BY = {
    **dict.fromkeys(("copy", "to_copy"), "to"),
    **dict.fromkeys(("fused_dropout", "native_dropout"), "dropout"),
    **dict.fromkeys(("cpp_function", "differentiable_graph"), "scripted code"),
    "copy_slices": "index_put_",
    "rrelu_with_noise": "rrelu",
    "s_where": "where",
}

# Words in the name of a backward op, and the functions that a user calls to reach it.
_REACHED_BY = {
    "attention": ["scaled_dot_product_attention"],
    "cudnn_rnn": ["lstm", "gru", "rnn_tanh", "rnn_relu"],
    "lstm_cell": ["lstm", "lstm_cell"],
    "gru_cell": ["gru", "gru_cell"],
    "rms_norm": ["rms_norm"],
    "grid_sampler": ["grid_sampler"],
    "batch_norm": ["batch_norm", "instance_norm"],
    "conv": [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)],
    "embedding_dense": ["embedding"],
    "max_pool2d": ["max_pool2d"],
    "max_pool3d": ["max_pool3d"],
    "nll_loss": ["nll_loss_nd", "cross_entropy_loss"],
    "flection_pad|plication_pad": ["pad"],
}


class Name(NamedTuple):
    """An op's two names."""

    name: str  # In the report, and in `force` and `exclude`.
    qualified: str  # In a decisions file.

    def backward(self) -> "Name":
        """Return the names of this op's whole backward step."""
        before, at, where = self.qualified.partition("@")
        return Name(f"{self.name}_backward", f"{before}_backward{at}{where.rstrip('()')}")


def of_function(fn: Any, name: Optional[str]) -> Name:
    """Return the names of a guarded function, given the `name=` of its guard."""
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
    name, module = name or str(own), str(getattr(inner, "__module__", None) or "builtins")
    return Name(name, f"{module.partition('.')[0]}::{name}@{module}.{where}")


def short_name(qualified: str) -> str:
    """Shorten "torch_cluster::radius" to `radius`, and "app::resize@app.resize" to `resize`.

    An extension's backward op, "torchvision::_roi_align_backward", is `roi_align_backward`, as its
    step is called on old torch too.
    """
    namespace, _, name = qualified.partition("::")
    if namespace != "aten" and re.fullmatch(r"_\w+_backward", name):
        return name[1:]
    return name.rsplit("@", 1)[0]


def op_name(attribute: str) -> str:
    """Return the name under which a torch function, method or operator is reported."""
    attribute = _ALIASES.get(attribute, attribute)
    if attribute not in OPERATOR_METHODS:
        return attribute[len("thnn_") :] if attribute.startswith("thnn_") else attribute
    name = attribute.strip("_")
    side, rest = name[0], name[1:]
    if rest in _BINARY and side == "r":
        return _OPERATORS.get(rest, rest)
    if rest in _BINARY and side == "i":
        return _OPERATORS.get(rest, rest) + "_"
    return _OPERATORS.get(name, name)


def meanings(spelling: str) -> Tuple[str, ...]:
    """Return the op names that `radius`, `torch_cluster::radius` or `F.interpolate` may mean."""
    parts = re.split(r"::|\.", spelling)
    last = parts[-1]
    if len(parts) > 1 and parts[-2] in ("linalg", "fft", "special"):
        last = f"{parts[-2]}_{last}"
    return (spelling, op_name(last)) + _ENDS_IN.get(last, ())


def op_of_node(class_name: str) -> str:
    """Return the op that made an autograd node: `index_select` for `IndexSelectBackward0`."""
    words = re.sub(r"Backwards?\d*$", "", class_name)
    name = re.sub(r"(?<=\w)(?=[A-Z][a-z]|L\d)", "_", words).lower()
    return _MADE_BY.get(name, name)


def forward_ops(backward: str) -> List[str]:
    """Guess the names of the functions whose backward step ends in this op. Some may not exist."""
    for words, ops in _REACHED_BY.items():
        if re.search(words, backward):
            return ops
    return [re.sub(r"^_*(native_|cudnn_)?|_backward.*", "", backward)]
