"""Python imports this at start-up in each process under `fallbackguard run`."""

import importlib
import os
import sys


def _start() -> None:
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
            # Its last copy, since a preloaded file may have added more after it.
            for at in [at for at, entry in enumerate(sys.path) if entry == home][-1:]:
                del sys.path[at]

    ours = sys.modules.pop("sitecustomize")
    try:  # We stand in front of any that was there already.
        importlib.import_module("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if getattr(error, "name", None) != "sitecustomize":
            raise


_start()
