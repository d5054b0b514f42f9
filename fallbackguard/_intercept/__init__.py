"""How a call reaches the pipeline. Each of these modules registers its patches."""

from . import backward, bindings, custom, extensions, script  # noqa: F401
