"""What each Python under `fallbackguard run` does at start-up. `boot/` calls it."""

import atexit
import contextlib
import importlib.util
import json
import os
import re
import shutil
import sys
import traceback
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Optional, Set

from .._compat.optional_torch import has_torch
from . import cuda_libraries, own_script, processes, shadows, spool
from .run_report import finish
from .run_settings import VARIABLE, Run, this_python

_PRELOADED = "fallbackguard_preload"


def _is_resource_tracker() -> bool:
    """Whether this process is multiprocessing's resource tracker.

    The tracker has no use for torch, and a board has no memory to spare for loading it.
    """
    command = " ".join(processes.own_arguments())
    return bool(re.search(r"from multiprocessing\.\w+_tracker import", command))


def _preload(run: Run, path: str) -> None:
    """Run the file of `--preload`, and end the process if it fails.

    The file runs before the script. Once the script is importing, the modules to patch may be half
    made.
    """
    folders = [*run.folders, os.path.dirname(path)]
    run = run._replace(argv=run.argv or own_script.argv())
    run._replace(preload=None).export()  # A Python that the file starts must not run it again.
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
    run.export()


def _tell(news: str) -> None:
    print(f"fallbackguard: {sys.executable} {news}", file=sys.stderr)


def start(had: Set[str]) -> None:
    """Guard this process once it loads CUDA code. `had` names the modules from before we came.

    No framework is imported here, because the script may set variables for it first.
    """
    run = Run(**json.loads(os.environ[VARIABLE]))

    def report_at_exit() -> None:
        if run.pid == os.getpid():  # A forked child inherits exit handlers.
            finish(run)

    if run.pid == os.getpid():
        atexit.register(report_at_exit)
        run = run._replace(python=this_python())  # The command may name a Python of its own.
    run = run._replace(folders=list(dict.fromkeys([*run.folders, *own_script.folders()])))
    run.export()
    is_preloaded = run.python == this_python()

    is_guarded = False

    def guard_everything(module: Optional[ModuleType] = None) -> None:
        nonlocal is_guarded
        is_torch = getattr(module, "__name__", "") == "torch"
        # While torch is being imported, it may load a library or another framework.
        if is_guarded or (has_torch() and not is_torch):
            return
        is_guarded = True
        stop_watching()
        missing = [name for name in ("loguru", "elftools") if not importlib.util.find_spec(name)]
        if missing:
            _tell(f"is not guarded: it lacks {missing[0]}. Install fallbackguard for it.")
            return
        if run.preload is not None and not is_preloaded:
            _tell("has not run the file of --preload. Start `run` with that Python.")
        from .._api import enabled

        spool.follow(run.folder)
        if run.forecast:
            wrapt.register_post_import_hook(start_forecast, "torch")
        scope = enabled()
        scope.__enter__()
        atexit.register(scope.report_an_uncaught_error)

    def start_forecast(torch: ModuleType) -> None:
        from .forecast import observer

        observer.start(*run.forecast or ())

    import wrapt

    stop_watching = cuda_libraries.watch(guard_everything)
    for name in cuda_libraries.FRAMEWORKS:
        wrapt.register_post_import_hook(guard_everything, name)
    shadows.forget(set(sys.modules) - had, run.folders)
    if run.preload is not None and is_preloaded and not _is_resource_tracker():
        _preload(run, run.preload)
