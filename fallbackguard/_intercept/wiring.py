"""The one place where the parts are made, and given to each other."""

import atexit
from typing import List

from .._compat import builtins as torchs
from .._compat import dispatch
from .._cuda.cub import CubErrors
from .._rescue import launches
from .._state.patching import patching
from . import extensions, graphs, script
from .attribute import Patch
from .backward import compiled, custom, dispatched, engine, isolation
from .bindings import Loading
from .builtins import Builtins
from .patches import Patches
from .table import Table

table = Table(isolation.run, isolation.applies_to)
torch_builtins = Builtins(table, torchs.torch_homes)
extension_builtins = Builtins(table, torchs.op_namespaces)
watch = launches.watch
loading = Loading(watch, extension_builtins)


def _for_any_guard() -> List[Patch]:
    """The patches that are in place while any scope is open, or any guard is alive."""
    found: List[Patch] = [] if dispatch.has_modes else [CubErrors()]
    found.append(engine.patch(dispatched.DispatchedOps(table)))
    found += [*loading.patches(), *graphs.patches()]
    found.append(custom.patch())
    found += compiled.patches()
    found += extensions.patches(table, extension_builtins)
    found += script.patches(table)
    return found


patches = Patches(
    table,
    torch_builtins,
    extension_builtins,
    for_any_guard=_for_any_guard(),
    with_builtins=[torch_builtins.subclass_patch()],
    find_extensions=loading.look_if_needed,
)
patching.apply = patches.apply
atexit.register(launches.count_unanswered)
atexit.register(watch.switch, False)
