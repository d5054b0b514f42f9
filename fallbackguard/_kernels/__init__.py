"""The ways to run an op whose own kernel cannot launch.

A twin runs on the CPU, where the op's own CPU kernel is a different op or a slow one. A stand-in is
the op in plain tensor ops, and runs on the GPU. Each op's file registers its own.
"""

import importlib.util

from . import (
    as_on_cuda,  # noqa: F401
    resize,  # noqa: F401
    unfold,  # noqa: F401
)
from .registry import TWINS, stand_in

# The point-cloud twins use numpy, whose small ops are several times quicker than torch's. Every
# package that has these ops requires it.
if importlib.util.find_spec("numpy"):
    from . import (
        fps,  # noqa: F401
        grid,  # noqa: F401
        knn,  # noqa: F401
        radius,  # noqa: F401
        radius_on_gpu,  # noqa: F401
        random_walk,  # noqa: F401
    )

__all__ = ["TWINS", "stand_in"]
