"""Where and when a report is from."""

import platform
import time
from typing import Any, Dict, Mapping

Origin = Dict[str, Any]  # With the fields that `here` gives. It is empty in an older report.


def here(is_guarded: bool, gpu: str, versions: Mapping[str, str]) -> Origin:
    """The origin of a report that is made now, on this host."""
    return {
        "host": platform.node(),
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "guarded": is_guarded,
        "gpu": gpu,
        "versions": dict(versions),
    }
