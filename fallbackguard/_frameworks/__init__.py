"""The frameworks that we patch, each when the program imports it. None is imported for it."""

import functools
import importlib
from types import ModuleType

import wrapt

from .._intercept.loading import while_guarding
from .._report.log import warn

NAMES = {"cupy": "CuPy", "mxnet": "MXNet", "numba": "Numba", "triton": "Triton"}  # By package.
_MODULES = ("cupy", "mxnet", "numba.cuda", "triton")


def _patch(name: str, module: ModuleType) -> None:
    """Put in the patches of the file that is named after the module's package."""
    package = name.partition(".")[0]
    try:
        patches = importlib.import_module(f"{__name__}.{package}").patches(module)
    except (AttributeError, ImportError, TypeError) as error:
        message = f"This version of {NAMES[package]} is unknown, so its kernels are not relaunched"
        warn("limited", f"{message}: {error}.", package=package)
    else:
        while_guarding(*patches)


def _patch_torch(torch: ModuleType) -> None:
    importlib.import_module("fallbackguard._intercept.patches")


def patch_each_on_import() -> None:
    """Patch each framework that has been imported, and the others when they are."""
    wrapt.register_post_import_hook(_patch_torch, "torch")
    for name in _MODULES:
        wrapt.register_post_import_hook(functools.partial(_patch, name), name)
