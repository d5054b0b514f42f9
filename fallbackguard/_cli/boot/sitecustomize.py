"""Starts the guards in each process under `fallbackguard run`. Python imports it at start-up.

Python 2 must be able to read this file, since it is `python` on a Nano, and runs ROS's tools.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if entry != _here]

if "_FALLBACKGUARD_RUN" in os.environ and sys.version_info.major > 2:
    _had = set(sys.modules)
    # A child may be another Python, or the package may be a checkout that is not installed.
    _root = os.path.dirname(os.path.dirname(os.path.dirname(_here)))
    sys.path.append(_root)
    try:
        from fallbackguard._cli import run_startup

        run_startup.start(_had)
    except (ImportError, SyntaxError) as error:
        sys.stderr.write("fallbackguard: " + sys.executable + " is not guarded: %s\n" % error)
    finally:  # Take our entry off again. A preloaded file may have added others after it.
        _places = [place for place, entry in enumerate(sys.path) if entry == _root]
        if _places:
            del sys.path[_places[-1]]

# Import the `sitecustomize` that this file hides, if there is one.
_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    sys.modules["sitecustomize"] = _ours
    if getattr(error, "name", None) != "sitecustomize":
        raise
