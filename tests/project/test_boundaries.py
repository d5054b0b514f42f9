"""What may import what."""

import pathlib
import re

import pytest

from ..support import ROOT, output_of

PRIVATE_MODULE = re.compile(
    r"fallbackguard(\.\w+)*\._[a-z]\w*"  # A dotted name, in code or in a string.
    r"|from fallbackguard[\w.]* import (\([^)]*|.*)\b_[a-z]\w*"
    r"|from (\.+|tests\.)internals\b"
)


def test_no_test_of_behaviour_mentions_a_private_module():
    paths = sorted(pathlib.Path(ROOT, "tests", "behaviour").rglob("*.py"))
    mentions = [
        f"{path.relative_to(ROOT)}: {match.group()}"
        for path in paths
        for match in PRIVATE_MODULE.finditer(path.read_text(encoding="utf-8"))
    ]
    assert paths and not mentions, "A test that needs one belongs in tests/internals."


@pytest.mark.parametrize("folder", ["_launch", "_report"])
def test_the_launch_hook_and_the_report_can_be_imported_without_torch(folder):
    paths = pathlib.Path(ROOT, "fallbackguard", folder).rglob("*.py")
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    modules = sorted(name.replace(".__init__", "") for name in names)
    source = f"""
import importlib, sys
sys.modules["torch"] = None  # This makes `import torch` raise ImportError.
for name in {modules!r}:
    print(importlib.import_module(name).__name__)
"""
    assert modules and output_of("-c", source).split() == modules
