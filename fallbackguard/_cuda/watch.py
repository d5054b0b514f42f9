"""The launch watch: every extension's refused launches, seen at their source.

It does not matter what the extension would do next, be that to print, to exit or nothing.
"""

import contextlib
import ctypes
import functools
import os
from typing import Dict, List

from .._compat.interrupts import ignoring, pass_on_interrupt, patch_lock
from .._model import cures
from .._state.log import warn
from .binary import Binary, Unreadable
from .extension import REQUEST, Extension, may_be_an_extension
from .hook import Hook, Shared
from .libraries import Library, Slot
from .listener import Listener
from .loads import loads

watched: List[Extension] = []  # The extensions that have our hook, from the first.


class Watch:
    """Puts the hook into each extension, and has it tell the listener of each launch that fails."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._hooks: Dict[Extension, Dict[Slot, Hook]] = {}
        self._is_on = False
        self.modules_found = 0  # How many of the extensions have been Python modules.

    def search(self) -> None:
        """Watch the extensions that were loaded since the last search."""
        with patch_lock():
            if loads.are_unseen and not loads.visit(self._examine):
                message = "Extensions' launches cannot be watched on this system."
                warn("limited", f"{message} {cures.WRAP_UNWATCHED_CODE}")

    def switch(self, on: bool) -> None:
        with patch_lock(), contextlib.ExitStack() as stack:
            self._is_on = on
            still_loaded = [each for each in watched if each.keep_loaded(stack)]
            for extension in set(watched).difference(still_loaded):
                self._forget(extension)
            self.search()  # It forgets a library that has been closed and loaded again.
            for extension in still_loaded:
                self._point_slots(extension)

    def _point_slots(self, extension: Extension) -> None:
        for slot, made in self._hooks.get(extension, {}).items():
            slot.point_at(made.address if self._is_on else None)

    def _forget(self, extension: Extension) -> None:
        """Let go of a library that has been unloaded. Its slots are gone with it."""
        watched[:] = [each for each in watched if each is not extension]
        self._hooks.pop(extension, None)

    def _examine(self, library: Library) -> None:
        """Watch the library if it is an extension that launches, or say why that cannot be done."""
        for earlier in [each for each in watched if each.is_from(library)]:
            if self._has_hooks_in(earlier, library):  # A search was cut short just after it.
                return
            self._forget(earlier)
        launches, *needs = library.has_in_names(b"cudaLaunch", b"\0shm_open\0", b"\0dlopen\0")
        may_hold_runtime = all(needs)
        path = os.path.abspath(library.path)
        if not (launches or may_hold_runtime) or not may_be_an_extension(path):
            return
        try:
            if launches:
                self._add(Extension(library))
            else:
                with ignoring(Unreadable):
                    if Binary(path).has_kernels():
                        raise OSError("it has a CUDA runtime of its own inside")
        except OSError as error:
            pass_on_interrupt(error)
            message = f"The launches of {path} cannot be watched: {error}."
            warn("limited", f"{message} {cures.WRAP_UNWATCHED_CODE}", library=path)

    def _has_hooks_in(self, extension: Extension, library: Library) -> bool:
        """Whether the extension's hooks are in this library, and not in an earlier load of it."""
        ours = {made.address for made in self._hooks[extension].values()}
        return any(ctypes.c_void_p.from_address(at).value in ours for _, at in library.imports())

    def _add(self, extension: Extension) -> None:
        hooks: Dict[Slot, Hook] = {}
        for launcher, address in extension.launchers:
            slot = Slot(address)
            slot.require_writable()
            listener = functools.partial(self._listener.listen, extension, launcher, hooks, slot)
            notice = functools.partial(self._listener.notice, extension, launcher)
            hooks[slot] = Hook(extension.address(launcher), listener, notice)
        for address in extension.request_slots if hooks else ():
            slot = Slot(address)
            slot.require_writable()
            listener = functools.partial(self._listener.listen_to_request, extension, hooks, slot)
            # A request is no launch, so it is never held or counted.
            hooks[slot] = Hook(extension.address(REQUEST), listener, lambda *_: None, Shared())
        if hooks:
            self.modules_found += extension.is_module
            self._hooks[extension] = hooks
            watched.append(extension)
            self._point_slots(extension)
