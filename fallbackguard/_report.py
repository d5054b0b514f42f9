"""Reports that were pickled with 0.1.0 look for their classes here."""

from ._model.report import Record, Report  # noqa: F401
