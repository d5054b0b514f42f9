"""The ways to run an op whose own kernel cannot launch.

A twin runs on the CPU, where torch's or the extension's CPU op is a different op or a slow one. A
stand-in is the op in plain tensor ops, and runs on the GPU. Each op's file registers its own.
"""

from . import fps, grid, knn, radius, random_walk, resize, unfold  # noqa: F401
from .registry import TWINS, stand_in

__all__ = ["TWINS", "stand_in"]
