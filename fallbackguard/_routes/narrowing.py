"""Narrowing: a refused kernel of torch's or torchvision's is launched again, in smaller blocks."""

from typing import List, NamedTuple, Optional

from .._cuda import narrowable
from .._cuda.extension import Launch
from .._cuda.narrowable import Sizes
from .._cuda.ptx import Unfit
from .._state.decisions import Narrower
from .._state.environment import version_of
from .._state.log import warn
from .._state.process import state

_LARGEST_GRID = (2**31 - 1, 65535)  # In x and y. No rule cuts z.


class Key(NamedTuple):
    """What decides how far a launch must be narrowed."""

    device: int
    handle: int
    block: Sizes


def _key_of(refused: Launch) -> Key:
    return Key(refused.extension.device(), refused.handle, refused.block)


def _is_candidate(launch: Launch) -> bool:
    return launch.extension.package in narrowable.LISTED and launch.is_plain


def is_known(launch: Launch) -> bool:
    """Whether this launch has been refused before, and can be narrowed."""
    known = state.decisions.narrowed
    return bool(known) and _is_candidate(launch) and isinstance(known.get(_key_of(launch)), list)


def _blocks_to_try(refused: Launch) -> List[Narrower]:
    """The blocks that the list allows, and that the runtime does not rule out, or `Unfit`."""
    package, name = refused.extension.package, refused.kernel().name
    rule = narrowable.rule_for(package, name)
    if rule is None:
        raise Unfit("it is not known to work in smaller blocks")
    version = version_of(package)
    if not narrowable.was_checked(package, version):
        reason = f"{package} {version} has not been checked for narrowing"
        warn("limited", f"{name} is not relaunched, since {reason}.", kernel=name)
        raise Unfit(reason)
    attributes = refused.extension.attributes(refused.handle)
    if attributes.shared_bytes or refused.sizes[6]:  # No listed kernel does, but a fork's might.
        raise Unfit("its threads share memory")
    blocks = narrowable.narrower_blocks(refused.block, rule)
    most = attributes.most_threads
    return [each for each in blocks if each.block[0] * each.block[1] * each.block[2] <= most]


def prepare(refused: Launch) -> Key:
    """A key for `launch`. It raises `Unfit` for all that can be known without launching."""
    if not _is_candidate(refused):
        raise Unfit("it is no kernel of torch's or torchvision's")
    key, known = _key_of(refused), state.decisions.narrowed
    if key not in known:
        try:
            known[key] = _blocks_to_try(refused)
        except Unfit as reason:
            known[key] = str(reason)
    found = known[key]
    if isinstance(found, str):
        raise Unfit(found)
    return key


def launch_in(refused: Launch, narrower: Narrower) -> Optional[int]:
    """Try one smaller block. It gives CUDA's code, or None if the grid would be too large."""
    (x, y, z), (more_x, more_y) = refused.grid, narrower.growth
    if x * more_x > _LARGEST_GRID[0] or y * more_y > _LARGEST_GRID[1]:
        return None
    return refused.make_resized((x * more_x, y * more_y, z), narrower.block)


def launch(refused: Launch, key: Key) -> Sizes:
    """Launch a kernel that `prepare` has passed. It returns the new block, or raises `Unfit`."""
    known = state.decisions.narrowed
    blocks = known.get(key, "the decisions were reset meanwhile")
    if isinstance(blocks, str):
        raise Unfit(blocks)
    for place, narrower in enumerate(blocks):
        code = launch_in(refused, narrower)
        if code is None:
            raise Unfit("smaller blocks would need too large a grid")
        if code == 0:
            known[key] = blocks[place:]
            return narrower.block
    known[key] = reason = "it is refused in smaller blocks too"
    raise Unfit(reason)
