"""The mock runtime's controls. As a program, it runs a script with some kernels refused.

python mock_runtime.py PATTERN THREADS LAUNCHES.json SCRIPT [ARGUMENTS]
"""

import ctypes
import json
import re
import runpy
import sys
from typing import List, NamedTuple

_runtime = ctypes.CDLL(None)
_runtime.take_started.restype = ctypes.c_char_p


class Started(NamedTuple):
    kernel: str  # The bare name.
    grid: List[int]
    block: List[int]


def refuse(pattern, over=0):
    """Refuse the kernels whose names match, in blocks of over so many threads."""
    _runtime.refuse_kernels(pattern.encode(), over)


def started():
    """The launches since the last call that were not refused."""
    found = []
    for line in _runtime.take_started().decode().splitlines():
        *sizes, name = line.split(" ", 6)
        kernel = re.search(r"(\w+)[<(]", name).group(1)
        found.append(Started(kernel, list(map(int, sizes[:3])), list(map(int, sizes[3:]))))
    return found


if __name__ == "__main__":
    pattern, threads, launches, *sys.argv = sys.argv[1:]
    refuse(pattern, int(threads))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        with open(launches, "w") as file:
            json.dump(started(), file)
