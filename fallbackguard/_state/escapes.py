"""When an error of ours is counted: as soon as no attempt round it can still be rescued."""

import threading
from typing import Optional, TypeVar

from .._model.failures import note_of
from .._model.record import Unrescued
from .process import state
from .thread import GUARDED, Attempt, Escaped, thread

E = TypeVar("E", bound=BaseException)
_MOST_CHARACTERS = 2000


def counted(error: E) -> E:
    """The error, once it is on its way to the report. Call this once, where it is first raised."""
    note = note_of(error)
    if note is not None and thread.mode is GUARDED:  # In any other mode the error comes to us.
        note.is_counted = True
        record = Unrescued(note.name, state.users_line(), str(error).strip()[:_MOST_CHARACTERS])
        _hand_on(Escaped(record, note.is_open))
    return error


def _attempt_round_us() -> Optional[Attempt]:
    """The innermost attempt. Autograd's own threads work for the one that began their pass."""
    passes = state.passes[:]
    if thread.attempt is None and len(passes) == 1:
        if type(threading.current_thread()).__name__ == "_DummyThread":  # Python did not start it.
            return passes[0].attempt
    return thread.attempt


def _hand_on(escaped: Escaped) -> None:
    attempt = _attempt_round_us()
    if attempt is None or attempt.is_shared:
        state.ledger.fail(escaped.record)
    elif escaped.is_open or attempt.op is None:  # After a route, the next one gets its turn.
        count_caught(attempt)
        attempt.escaped = escaped
    else:
        state.ledger.fail(escaped.record)


def end(attempt: Attempt) -> None:
    """Pass outward the error that an attempt holds. The attempt is over, and is not rescued."""
    escaped, attempt.escaped = attempt.escaped, None
    if escaped is not None:
        _hand_on(escaped)


def count_caught(attempt: Optional[Attempt]) -> None:
    """Count the error that a running attempt holds, since the program has caught it and gone on."""
    if attempt is not None and attempt.escaped is not None:
        escaped, attempt.escaped = attempt.escaped, None
        state.ledger.fail(escaped.record)
