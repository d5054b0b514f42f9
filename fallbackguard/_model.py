"""A report that 0.2.0 pickled looks for two of its classes in `fallbackguard._model.report`."""

import sys

from ._report import record

sys.modules[f"{__name__}.report"] = record
