"""Reports on demand: of the whole process, or of one `with` block."""

from .._model.options import Options, switched_off
from .._model.report import Report
from .._state import escapes
from .._state.counts import Counts
from .._state.process import state
from .._state.thread import thread


def report_of(counts: Counts) -> Report:
    """The report of these counts, with any error that the program has just caught."""
    escapes.count_caught(thread.attempt)
    return state.ledger.report(counts)


class Block:
    """What `with enabled() as scope:` gives."""

    def __init__(self, options: Options) -> None:
        self._counts = Counts()
        if not switched_off():
            state.ledger.begin_block(self, self._counts, options.spellings())

    def report(self) -> Report:
        """What fell back, in any thread, while the block was open. `reset()` leaves it alone."""
        return report_of(self._counts)
