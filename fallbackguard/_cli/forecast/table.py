"""The table of what a Nano refuses. tests/mock_cuda/forecast_table.py makes torch's part."""

import csv
import os
from typing import List, NamedTuple

BOARDS = {"nano": "Jetson Nano", "tx2": "Jetson TX2"}  # Both boards have the same limits.
TORCH_VERSIONS = ("1.4", "1.7", "1.8", "1.10")
# The packages whose kernels the table covers. torch_cluster 1.5 is the last for a Nano's Python.
KNOWN_PACKAGES = ("aten", "torchvision", "torch_cluster")


class RefusedKernel(NamedTuple):
    """One row of the table: a kernel that is refused in one kind of call."""

    op: str
    variant: str  # What `variants.py` says of the call's arguments.
    dtype: str
    direction: str  # "forward" or "backward".
    kernel: str
    threads: str
    registers: str
    route: str
    route_preferring_gpu: str


def path_of(name: str) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(__file__)), "tables", f"{name}.csv")


def read(name: str) -> List[RefusedKernel]:
    """Read the rows of one file, such as "torch1.10"."""
    with open(path_of(name), newline="") as file:
        return [RefusedKernel(**fields) for fields in csv.DictReader(file)]


def rows_for(torch_version: str) -> List[RefusedKernel]:
    """List the rows for a board with this torch, its torchvision and torch_cluster."""
    return read(f"torch{torch_version}") + read("torch_cluster1.5")
