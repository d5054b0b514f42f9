import ctypes

from ..support import has_modes

if not hasattr(ctypes.CDLL(None), "take_launches"):  # Only `with-mock` can run these.
    collect_ignore_glob = ["test_*.py"]
elif has_modes():
    # torch 2 rescues a backward op by itself, from values that the mock's kernels never wrote.
    collect_ignore = ["test_errors.py", "test_nano.py", "test_sweep.py"]
