"""These tests need the mock runtime, and MXNet with no torch, which tests/conftest.py imports.

scripts/in-env mxnet tests/mock_cuda/with-mock python -m pytest \\
    --confcutdir tests/mxnet_on_mock tests/mxnet_on_mock
"""

import ctypes
import importlib.util
import os

if importlib.util.find_spec("torch") or not hasattr(ctypes.CDLL(None), "take_started"):
    collect_ignore_glob = ["test_*.py"]

for variable in [name for name in os.environ if name.startswith("FALLBACKGUARD_")]:
    del os.environ[variable]
