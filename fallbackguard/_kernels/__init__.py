"""Twins, adapters and stand-ins, with a file for each family of ops.

A twin does an op's job on the CPU. An adapter is a twin that calls the op's own CPU kernel and
corrects its answer. A stand-in does the job on the GPU in other tensor ops. Importing
 a file registers what it defines.
"""

import importlib.util

from . import (  # noqa: F401
    convolution,
    corrections,
    decompositions,
    deformable,
    grid_sample,
    norms,
    pointnet2,
    pooling,
    resize,
)
from .registry import CPU_CORRECTIONS, CPU_SUBSTITUTES, GPU_SUBSTITUTES

# The point-cloud twins use numpy, whose small ops are several times quicker than torch's. Every
# package that has these ops requires it.
if importlib.util.find_spec("numpy"):
    from . import cluster_sampling, knn, radius  # noqa: F401

__all__ = ["CPU_CORRECTIONS", "CPU_SUBSTITUTES", "GPU_SUBSTITUTES"]
