"""The ways in which calls reach the pipeline."""

# First of all: under `fallbackguard run`, importing torch imports this package's modules.
import torch  # noqa: F401
