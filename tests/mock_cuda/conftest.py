import ctypes

if not hasattr(ctypes.CDLL(None), "take_launches"):  # Only `with-mock` can run these.
    collect_ignore_glob = ["test_*.py"]
