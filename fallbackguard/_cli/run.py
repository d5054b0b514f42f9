"""`fallbackguard run`, which runs a command with every op guarded, and reports at its end.

A `sitecustomize` on PYTHONPATH calls `run_startup` in every Python under the command, and each
notes its rescues in a shared folder. If the command is a Python, it replaces this process, so that
argv, signals and the exit code are its own, and it reports as it exits. For any other, this process
waits, and then reports.
"""

import os
import tempfile
import time
from typing import List, NoReturn, Optional

from . import processes, program, waiting
from .run_report import finish, leave_a_watcher, let_go_of_files
from .run_settings import VARIABLE, Run, this_python


def execute(
    command: program.Program,
    report: Optional[str],
    preload: Optional[str],
    forecast: Optional[List[str]],
) -> NoReturn:
    """Run the command, with every Python under it guarded."""
    run = Run(
        pid=os.getpid(),
        folder=tempfile.mkdtemp(prefix="fallbackguard-"),
        began=time.monotonic(),
        report=report,
        preload=preload,
        folders=[],
        argv=[],
        python=this_python(),
        forecast=forecast,
    )
    leave_a_watcher(run)
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    run.export()
    child = 0 if command.is_python else waiting.fork()
    if not child:
        command.start()
    let_go_of_files(report)
    status = waiting.wait_for(child)
    finish(run, has_left_some=processes.any_stays(VARIABLE, os.path.basename(run.folder)))
    waiting.end_like(status)
