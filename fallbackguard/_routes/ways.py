"""The two ways to relaunch a kernel. Narrowing comes first, since it compiles nothing."""

import contextlib
from typing import Hashable, NamedTuple

from .._cuda import driver
from .._cuda.extension import Launch
from .._cuda.narrowable import Sizes
from .._cuda.ptx import Unfit
from . import narrowing, second_copy


class Relaunched(NamedTuple):
    """How a kernel was relaunched. The fields are named as in the report."""

    register_cap: int = 0
    block: Sizes = ()
    narrowed_block: Sizes = ()


def is_known(launch: Launch) -> bool:
    """Whether this launch has been refused before, and can be relaunched with no compiling."""
    return narrowing.is_known(launch) or second_copy.is_known(launch)


def prepare(refused: Launch) -> Hashable:
    """A key for `launch`, or `Unfit`. torch's own files are too large to search for PTX."""
    if refused.extension.is_torchs:
        return narrowing.prepare(refused)
    with contextlib.suppress(Unfit):
        return narrowing.prepare(refused)
    return second_copy.prepare(refused)


def device_of(key: Hashable) -> int:
    """The index of the GPU that a prepared launch is for."""
    return key.device if isinstance(key, narrowing.Key) else driver.device()


def launch(refused: Launch, key: Hashable) -> Relaunched:
    """Launch a kernel that `prepare` has passed, or raise `Unfit`."""
    if isinstance(key, narrowing.Key):
        try:
            return Relaunched(block=key.block, narrowed_block=narrowing.launch(refused, key))
        except Unfit:
            if refused.extension.is_torchs:
                raise
        key = second_copy.prepare(refused)
    return Relaunched(register_cap=second_copy.launch(refused, key))
