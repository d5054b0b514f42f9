"""How ops are named, and which ops a user's spelling means."""

import re
from typing import Tuple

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


def op_name(attribute: str) -> str:
    """The name under which a torch function, method or operator is reported."""
    attribute = _ALIASES.get(attribute, attribute)
    if attribute not in OPERATOR_METHODS:
        return attribute[len("thnn_") :] if attribute.startswith("thnn_") else attribute
    name, suffix = attribute.strip("_"), ""
    if name[1:] in _BINARY and name[0] in "ri":
        name, suffix = name[1:], "_" if name[0] == "i" else ""
    return _OPERATORS.get(name, name) + suffix


def meanings(spelling: str) -> Tuple[str, ...]:
    """The op names that `radius`, `torch_cluster::radius` or `F.interpolate` may stand for."""
    parts = re.split(r"::|\.", spelling)
    last = parts[-1]
    if len(parts) > 1 and parts[-2] in ("linalg", "fft", "special"):
        last = f"{parts[-2]}_{last}"
    return (spelling, op_name(last)) + _ENDS_IN.get(last, ())
