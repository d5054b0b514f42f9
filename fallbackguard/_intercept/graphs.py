"""The patches that tell when torch begins and ends the capture of a CUDA graph."""

import functools
from typing import Any, List

from .._compat.devices import GRAPH_CLASS, is_thread_capturing
from .._core.launches import raise_pending
from .._core.ops import Function
from .._launch.captures import captures
from .._launch.pending import pending
from .attribute import Attribute, Patch

_EARLIER = "a capture that began before the patches were in place"


class _EarlierCapture:
    """Notes a capture that a scope is opened inside."""

    def switch(self, on: bool) -> None:
        if on and is_thread_capturing():
            captures.begin(_EARLIER)
        elif not on and captures.running:
            captures.end(*captures.running)


def _after_begin(native: Function) -> Function:
    @functools.wraps(native)
    def capture_begin(graph: object, *args: Any, **kwargs: Any) -> None:
        native(graph, *args, **kwargs)
        captures.begin(id(graph))

    return capture_begin


def _after_end(native: Function) -> Function:
    @functools.wraps(native)
    def capture_end(graph: object) -> None:
        try:
            native(graph)
        finally:
            captures.end(id(graph), _EARLIER)
        if pending.blocking():  # The graph lacks a kernel, and must not be replayed.
            raise_pending()

    return capture_end


def patches() -> List[Patch]:
    if GRAPH_CLASS is None:
        return []
    return [
        Attribute(GRAPH_CLASS, "capture_begin", _after_begin),
        Attribute(GRAPH_CLASS, "capture_end", _after_end),
        _EarlierCapture(),
    ]
