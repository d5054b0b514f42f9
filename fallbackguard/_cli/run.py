"""`fallbackguard run`.

The command replaces itself with `python script.py`, so argv, signals and the exit code are
Python's own. A `sitecustomize` on PYTHONPATH then calls `start` in that process and in every Python
below it. Each notes its rescues in a shared folder, and the first reports on them all as it exits.
"""

import atexit
import contextlib
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
import time
import traceback
from importlib.machinery import SourceFileLoader
from typing import Any, List, Optional

from .._state import decision_file
from . import report_file, spool

VARIABLE = "_FALLBACKGUARD_RUN"
_REPORT_SECONDS = 1.0
_PRELOADED = "fallbackguard_preload"


def prepare(report: Optional[str], preload: Optional[str], command: List[str]) -> None:
    is_module = command[0] == "-m"
    run = {
        "pid": os.getpid(),
        "folder": tempfile.mkdtemp(prefix="fallbackguard-"),
        "began": time.time(),
        "report": report,
        "preload": preload,
        "home": os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0])),
        "argv": command[:1] + command[1 + is_module :] if preload else [],
        "python": sys.executable,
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
            written = 0.0
            while os.path.isdir(run["folder"]) and _is_running(run["pid"]):
                if time.monotonic() - written > _REPORT_SECONDS:
                    _keep_current(run)
                    written = time.monotonic()
                time.sleep(0.05)
            _finish(run)
    finally:
        os._exit(0)


def _keep_current(run: Any) -> None:
    if run["report"] and report_file.can_be_rewritten(run["report"]):
        # The lock keeps this from coming after the last report, which tells of any trouble.
        with contextlib.suppress(OSError), decision_file.locked(run["folder"]):
            report_file.write(
                run["report"], spool.collect(run["folder"], time.time() - run["began"])
            )


def _finish(run: Any) -> None:
    try:
        with decision_file.locked(run["folder"]):
            report = spool.collect(run["folder"], time.time() - run["began"])
            shutil.rmtree(run["folder"], ignore_errors=True)
    except OSError:  # The report is out already.
        return
    text = f"{report}\n"
    if run["report"]:
        try:
            report_file.write(run["report"], report)
        except OSError as error:
            text += f"fallbackguard: cannot write the report: {error}\n"
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def _only_keeps_books() -> bool:
    """multiprocessing starts one such helper. It has no use for torch, and a board no room."""
    with contextlib.suppress(OSError), open("/proc/self/cmdline", "rb") as file:
        return bool(re.search(rb"from multiprocessing\.\w+_tracker import", file.read()))
    return False


def _preload(run: Any) -> None:
    """Before the script: once that is importing, the modules to patch may be half made."""
    variable = os.environ[VARIABLE]
    os.environ[VARIABLE] = json.dumps(dict(run, preload=None))  # For Pythons that the file starts.
    folders = [run["home"], os.path.dirname(run["preload"])]
    sys.path[:0] = folders
    sys.argv = getattr(sys, "argv", run["argv"])  # Python 3.6 has yet to set it.
    try:
        loader = SourceFileLoader(_PRELOADED, run["preload"])
        spec: Any = importlib.util.spec_from_loader(_PRELOADED, loader)
        module = sys.modules[_PRELOADED] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except BaseException:  # Python would print one line, and run the script without its guards.
        traceback.print_exc()
        print(f"fallbackguard: --preload {run['preload']} failed.", file=sys.stderr, flush=True)
        if run["pid"] == os.getpid():
            shutil.rmtree(run["folder"], ignore_errors=True)
        os._exit(1)
    for folder in folders:
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
    os.environ[VARIABLE] = variable


def start() -> None:
    """Guard this process once it imports torch, and not before: it may set variables first."""
    run = json.loads(os.environ[VARIABLE])
    if run["pid"] == os.getpid():
        # A forked child inherits exit handlers.
        atexit.register(lambda: _finish(run) if run["pid"] == os.getpid() else None)

    def guard_everything(torch: Any) -> None:
        from .._api import enabled

        spool.follow(run["folder"])
        scope = enabled()
        scope.__enter__()
        atexit.register(scope.report_an_uncaught_error)

    import wrapt

    wrapt.register_post_import_hook(guard_everything, "torch")
    if run["preload"] and run["python"] == sys.executable and not _only_keeps_books():
        _preload(run)
