"""The patches that tell when torch begins and ends the capture of a CUDA graph."""

import functools
from typing import Any, List

from .._compat.devices import GRAPH_CLASS, is_thread_capturing
from .._compat.interrupts import bracket
from .._cuda.captures import captures
from .._cuda.lost import lost_launches
from .._model.ops import (
    Function,
)
from .._rescue.launches import check_flag
from .attribute import Attribute, Patch

_EARLIER = "a capture that began before the patches were in place"


class _EarlierCapture:
    """Notes a capture that a scope is opened inside."""

    def switch(self, on: bool) -> None:
        if on and is_thread_capturing():
            captures.begin(_EARLIER)
        elif not on and captures.running:
            captures.end(*captures.running)


def _noting_begin(native: Function) -> Function:
    @functools.wraps(native)
    def capture_begin(graph: object, *args: Any, **kwargs: Any) -> None:
        native(graph, *args, **kwargs)
        captures.begin(id(graph))

    return capture_begin


def _noting_end(native: Function) -> Function:
    @functools.wraps(native)
    def capture_end(graph: object) -> None:
        bracket(lambda: None, lambda: native(graph), lambda: captures.end(id(graph), _EARLIER))
        if lost_launches.is_set:  # The graph lacks a kernel, and must not be replayed.
            check_flag()

    return capture_end


def patches() -> List[Patch]:
    if GRAPH_CLASS is None:
        return []
    return [
        Attribute(GRAPH_CLASS, "capture_begin", _noting_begin),
        Attribute(GRAPH_CLASS, "capture_end", _noting_end),
        _EarlierCapture(),
    ]
