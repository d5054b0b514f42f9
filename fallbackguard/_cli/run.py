"""`fallbackguard run`.

The command replaces itself with `python script.py`, so argv, signals and the exit code are
Python's own. A `sitecustomize` on PYTHONPATH then calls `start` in that process and in every Python
below it. Each notes its rescues in a shared folder, and the first reports on them all as it exits.
"""

import atexit
import contextlib
import json
import os
import sys
import tempfile
import time
from typing import Any, Optional

from . import spool

VARIABLE = "_FALLBACKGUARD_RUN"


def prepare(report: Optional[str]) -> None:
    run = {
        "pid": os.getpid(),
        "folder": tempfile.mkdtemp(prefix="fallbackguard-"),
        "began": time.time(),
        "report": report,
    }
    _leave_a_watcher(run)
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    os.environ[VARIABLE] = json.dumps(run)


def _is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def _leave_a_watcher(run: Any) -> None:
    """A process that reports if the script dies with no exit handlers: a segfault, or a signal."""
    if not _is_running(run["pid"]):  # There is no /proc to watch.
        return
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    try:
        os.setsid()  # Out of Ctrl-C's reach, and after the second fork not the script's child.
        if os.fork() == 0:
            os.closerange(0, 2)
            while os.path.isdir(run["folder"]) and _is_running(run["pid"]):
                time.sleep(0.05)
            _finish(run)
    finally:
        os._exit(0)


def _finish(run: Any) -> None:
    if not os.path.isdir(run["folder"]):
        return
    report = spool.collect(run["folder"], time.time() - run["began"])
    text = f"{report}\n"
    if run["report"]:
        try:
            with open(run["report"], "w", encoding="utf-8") as file:
                json.dump(report.to_dict(), file, indent=1)
        except OSError as error:
            text += f"fallbackguard: cannot write the report: {error}\n"
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def start() -> None:
    """Guard this process once it imports torch, and not before: it may set variables first."""
    run = json.loads(os.environ[VARIABLE])
    if run["pid"] == os.getpid():
        # A forked child inherits exit handlers.
        atexit.register(lambda: _finish(run) if run["pid"] == os.getpid() else None)

    def guard_everything(torch: Any) -> None:
        from .._api import enabled

        spool.follow(run["folder"])
        enabled().__enter__()

    import wrapt

    wrapt.register_post_import_hook(guard_everything, "torch")
