"""torch's private names stay in one folder, and none has been renamed behind our back."""

import glob
import os
import re

import pytest
import torch

import fallbackguard
from fallbackguard._compat import compiler, devices, dispatch, features, torchscript

from ...support import ROOT

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))
PRIVATE = re.compile(
    r"\btorch(\.\w+)*\._(?!_)\w|\bfrom torch[\w.]* import _"
    r"|(?<!self)\._(op|schema|base|version|forward_cls|backward_hooks|sequence_nr|modules)\b"
)


@pytest.mark.skipif(VERSION < (2, 11) or not torch.version.cuda, reason="needs the newest torch")
def test_every_probe_finds_its_target():
    with fallbackguard.enabled():
        torchscript.script_builtins(), devices.architectures()
    assert len(features.found) > 25
    assert [path for path, is_found in features.found.items() if not is_found] == []
    assert dispatch.spare_key() is not None
    for plain in (torch.nn.Identity(), lambda x: x):
        assert compiler._source_of(torch.compile(plain, backend="eager")) is plain


def test_a_probe_that_finds_nothing_is_listed(monkeypatch):
    monkeypatch.setattr(features, "found", {})
    assert features.probe("_C.renamed.since", 3) == 3 and features.has("nn.Module")
    assert features.found == {"_C.renamed.since": False, "nn.Module": True}


def test_no_other_folder_uses_a_private_name_of_torch_s():
    paths = glob.glob(os.path.join(ROOT, "fallbackguard", "**", "*.py"), recursive=True)
    users = set()
    for path in paths:
        with open(path, encoding="utf-8") as file:
            if PRIVATE.search(file.read()):
                users.add(os.path.basename(os.path.dirname(path)))
    assert users == {"_compat"}
