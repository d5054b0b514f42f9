"""Reports that were pickled with 0.1.0 look for their classes here."""

from ._model.record import Record  # noqa: F401
from ._model.report import Report  # noqa: F401
