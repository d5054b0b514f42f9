"""`fallbackguard run`, which runs a script with every op guarded, and reports at its end.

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
from types import ModuleType
from typing import List, NamedTuple, Optional

from .._state import decision_file
from . import report_file, spool

VARIABLE = "_FALLBACKGUARD_RUN"
_REPORT_SECONDS = 1.0
_PRELOADED = "fallbackguard_preload"


class _Run(NamedTuple):
    """What every process under one `fallbackguard run` is told, as JSON in VARIABLE."""

    pid: int  # This process runs the script, and prints the report.
    folder: str  # Every process notes its rescues here.
    began: float
    report: Optional[str]
    preload: Optional[str]
    home: str  # Python puts this folder first on the script's path.
    argv: List[str]  # The preloaded file sees this as `sys.argv` on Python 3.6.
    python: str

    def export(self) -> None:
        os.environ[VARIABLE] = json.dumps(self._asdict())


def prepare(report: Optional[str], preload: Optional[str], command: List[str]) -> None:
    """Set the environment so that `python *command`, once it replaces this process, is guarded."""
    if command[0] == "-m":
        home = os.getcwd()
        argv = ["-m", *command[2:]]
    else:
        home = os.path.dirname(os.path.realpath(command[0]))
        argv = command
    run = _Run(
        pid=os.getpid(),
        folder=tempfile.mkdtemp(prefix="fallbackguard-"),
        began=time.time(),
        report=report,
        preload=preload,
        home=home,
        argv=argv if preload else [],
        python=sys.executable,
    )
    _leave_a_watcher(run)
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    run.export()


def _is_running(pid: int) -> bool:
    """Whether /proc shows the process, and not as a zombie."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def _leave_a_watcher(run: _Run) -> None:
    """Start a process that keeps the report file current, and reports if the script cannot.

    A script that dies of a segfault or a signal runs no exit handlers.
    """
    if not _is_running(run.pid):  # There is no /proc to watch.
        return
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    try:
        # A new session is out of Ctrl-C's reach. After a second fork it is not the script's child.
        os.setsid()
        if os.fork() == 0:
            os.closerange(0, 2)
            written = 0.0
            while os.path.isdir(run.folder) and _is_running(run.pid):
                if time.monotonic() - written > _REPORT_SECONDS:
                    _keep_current(run)
                    written = time.monotonic()
                time.sleep(0.05)
            _finish(run)
    finally:
        os._exit(0)


def _keep_current(run: _Run) -> None:
    """Rewrite the report file with the rescues so far."""
    if run.report is None or not report_file.can_be_rewritten(run.report):
        return
    # The lock keeps this write from coming after the last report, which tells of any trouble.
    with contextlib.suppress(OSError), decision_file.locked(run.folder):
        report_file.write(run.report, spool.collect(run.folder, time.time() - run.began))


def _finish(run: _Run) -> None:
    """Print and write the last report, and remove the folder. Only the first caller does so."""
    try:
        with decision_file.locked(run.folder):
            report = spool.collect(run.folder, time.time() - run.began)
            shutil.rmtree(run.folder, ignore_errors=True)
    except OSError:  # The report is out already.
        return
    text = f"{report}\n"
    if run.report is not None:
        try:
            report_file.write(run.report, report)
        except OSError as error:
            text += f"fallbackguard: cannot write the report: {error}\n"
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))


def _is_resource_tracker() -> bool:
    """Whether this process is multiprocessing's resource tracker.

    The tracker has no use for torch, and a board has no memory to spare for loading it.
    """
    with contextlib.suppress(OSError), open("/proc/self/cmdline", "rb") as file:
        return bool(re.search(rb"from multiprocessing\.\w+_tracker import", file.read()))
    return False


def _preload(run: _Run, path: str) -> None:
    """Run the file of `--preload`, and end the process if it fails.

    The file runs before the script. Once the script is importing, the modules to patch may be half
    made.
    """
    variable = os.environ[VARIABLE]
    run._replace(preload=None).export()  # A Python that the file starts must not run it again.
    folders = [run.home, os.path.dirname(path)]
    sys.path[:0] = folders
    sys.argv = getattr(sys, "argv", run.argv)  # Python 3.6 has yet to set it.
    try:
        loader = SourceFileLoader(_PRELOADED, path)
        spec = importlib.util.spec_from_loader(_PRELOADED, loader)
        assert spec is not None
        module = sys.modules[_PRELOADED] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except BaseException:  # Python would print one line, and run the script without its guards.
        traceback.print_exc()
        print(f"fallbackguard: --preload {path} failed.", file=sys.stderr, flush=True)
        if run.pid == os.getpid():
            shutil.rmtree(run.folder, ignore_errors=True)
        os._exit(1)
    for folder in folders:
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
    os.environ[VARIABLE] = variable


def start() -> None:
    """Guard this process once it imports torch.

    torch is not imported here, because the script may set variables for it first.
    """
    run = _Run(**json.loads(os.environ[VARIABLE]))

    def report_at_exit() -> None:
        if run.pid == os.getpid():  # A forked child inherits exit handlers.
            _finish(run)

    if run.pid == os.getpid():
        atexit.register(report_at_exit)

    def guard_everything(torch: ModuleType) -> None:
        from .._api import enabled

        spool.follow(run.folder)
        scope = enabled()
        scope.__enter__()
        atexit.register(scope.report_an_uncaught_error)

    import wrapt

    wrapt.register_post_import_hook(guard_everything, "torch")
    if run.preload is not None and run.python == sys.executable and not _is_resource_tracker():
        _preload(run, run.preload)
