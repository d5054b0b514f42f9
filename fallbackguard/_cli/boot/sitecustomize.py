"""Starts the guards in each process under `fallbackguard run`. Python imports it at start-up."""

import importlib
import os
import sys


def _remove_last_from_path(folder: str) -> None:
    """Take the folder's last entry off `sys.path`. A preloaded file may have added others after."""
    places = [place for place, entry in enumerate(sys.path) if entry == folder]
    if places:
        del sys.path[places[-1]]


def _start() -> None:
    """Guard this process, and then import the `sitecustomize` that this file hides, if any."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if "_FALLBACKGUARD_RUN" in os.environ:
        # A child may be another Python, or the package may be a checkout that is not installed.
        home = os.path.dirname(os.path.dirname(os.path.dirname(here)))
        sys.path.append(home)
        try:
            importlib.import_module("fallbackguard._cli.run").start()
        except (ImportError, SyntaxError) as error:
            sys.stderr.write("fallbackguard: " + sys.executable + " is not guarded: %s\n" % error)
        finally:
            _remove_last_from_path(home)

    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if getattr(error, "name", None) != "sitecustomize":
            raise


_start()
