"""The process that waits for the program, prints the forecast and chooses the exit status."""

import itertools
import os
import shutil
import tempfile
from typing import Iterator, List, Optional, Tuple

from ..._core.options import Options
from ..._report.report_table import wrapped
from .. import waiting
from ..run_report import let_go_of_files, write_last
from . import call_notes, table
from .call_notes import RefusedCall, Seen

WOULD_BE_REFUSED = 3  # The exit status under --strict. Python's own failures give 1 and 2.


def _by_number(where: str) -> Tuple[str, str]:
    file, _, line = where.rpartition(":")
    return file, line.zfill(9)


def _lines_of(found: List[RefusedCall]) -> Iterator[str]:
    for _, group in itertools.groupby(found, key=lambda each: (each.op, each.dtype, each.route)):
        alike = list(group)
        yield ""
        yield from wrapped(f"{alike[0].op} in {alike[0].dtype}")
        yield from wrapped(f"route: {alike[0].route}", "  ")
        yield from wrapped(alike[0].cause, "  ")
        for where in sorted({each.where for each in alike}, key=_by_number):
            yield from wrapped(f"at {where}", "  ")


def _text(seen: Seen, board: str, status: int) -> Iterator[str]:
    if not seen.has_begun:
        yield "fallbackguard: there is no forecast, since no Python in reach imported torch."
        return
    ops = len({each.op for each in seen.calls})
    count = {0: "no op", 1: "1 op"}.get(ops, f"{ops} ops")
    yield from wrapped(f"fallbackguard: a {board} would probably refuse {count} of this run.")
    yield from _lines_of(seen.calls)
    yield ""
    if status:
        how = f"with status {status}" if status > 0 else f"by signal {-status}"
        yield from wrapped(f"The program ended {how}, so this may be incomplete.")
    if seen.unknown:
        yield from wrapped(f"Nothing is known about these extensions: {', '.join(seen.unknown)}.")
    for script in seen.unseen:
        yield from wrapped(f"The script {script} hides its ops. PYTORCH_JIT=0 shows them.")
    yield from wrapped(
        "This is a prediction from register counts, and no board has checked it. On the board, "
        "`fallbackguard doctor` tries each of these ops."
    )


def _how_to_allow(decisions: Optional[str]) -> str:
    if decisions is None:
        return "To allow them, give the board's decisions file, or --force."
    if os.path.exists(decisions):
        return f"The decisions file, {decisions!r}, does not allow them."
    return f"The decisions file is {decisions!r}, and it does not exist."


def fork_for_program(board: str, torch_version: str, options: Options) -> str:
    """Return in a child, with the folder for its notes. This process reports on it, and exits."""
    folder = tempfile.mkdtemp(prefix="fallbackguard-forecast-")
    child = waiting.fork()
    if not child:
        return folder
    let_go_of_files()
    status = waiting.wait_for(child)
    seen = call_notes.collect(folder)
    shutil.rmtree(folder, ignore_errors=True)
    lines = list(_text(seen, f"{table.BOARDS[board]} with torch {torch_version}", status))
    unlisted = sorted({each.op for each in seen.calls if not each.is_allowed})
    if options.strict and unlisted:
        cure = _how_to_allow(options.decisions)
        lines += wrapped(f"--strict fails for {', '.join(unlisted)}. {cure}")
    write_last("\n".join(lines) + "\n")
    has_failed = options.strict and (unlisted or not seen.has_begun)
    waiting.end_like(status or (WOULD_BE_REFUSED if has_failed else 0))
