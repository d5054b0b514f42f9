"""A decisions file that nearly applies, and one that its owner has edited."""

import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fallbackguard
from fallbackguard import FallbackError, enabled
from fallbackguard._state import decision_file
from fallbackguard.testing import refuse

from ..support import image

ENTRY = {"op": "a::b", "dtype": "c", "options": [], "reason": "no_kernel", "environment": {}}


def rescue(device, path, **options):
    fallbackguard.reset()
    with refuse("relu"), enabled(decisions=path, **options):
        image(device).relu()


@pytest.mark.parametrize(
    "old, new, words, is_a_slip",
    [
        ("aten::relu", "relu", "its \"op\" is 'relu', not 'aten::relu'", True),
        ('"float32"', '"torch.float32"', "its \"dtype\" is 'torch.float32'", True),
        (str(torch.__version__), "0.1", "its \"torch\" is '0.1'", True),
        ('"float32"', '"float16"', "its \"dtype\" is 'float16'", False),
        ("[]", '["strided"]', "lacks its \"options\" ['strided'], and has ['contiguous']", False),
        ("aten::relu", "aten:relu", "its \"op\" is 'aten:relu'", True),
        ("aten::relu", "aten::relu_", "no entry for aten::relu", False),
        ("aten::relu", "aten::tanh", "no entry for aten::relu", False),
    ],
)
def test_an_entry(device, tmp_path, log, old, new, words, is_a_slip):
    path = tmp_path / "board.json"
    rescue(device, path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FallbackError) as caught:
        rescue(device, path, strict=True)
    assert words in str(caught.value) and str(path) in str(caught.value)
    del log[:]
    rescue(device, path)
    assert any(words in entry["message"] for entry in log) == is_a_slip


@pytest.mark.parametrize("name", ["board.json\r", "board.json ", "baord.json", "board", "other"])
def test_a_path(device, tmp_path, name):
    rescue(device, tmp_path / "board.json")
    with pytest.raises(FallbackError, match="does not exist") as caught:
        rescue(device, tmp_path / name, strict=True)
    assert ("but 'board.json' does" in str(caught.value)) == (name != "other")


@given(
    st.permutations(
        [
            '"format":"fallbackguard-decisions"',
            '"version" : 1',
            '"decisions": [%s]',
            '"jetpack": 4.10',
            '"note": ["é \\u00e9 \\"decisions\\": [", {"decisions": [1e3]}]',
        ]
    ),
    st.sampled_from(["", " \r\n", json.dumps(dict(ENTRY, op="c::d"))]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
)
def test_a_rewrite_only_inserts(tmp_path_factory, fields, stored, encoding):
    path, text = tmp_path_factory.getbasetemp() / "edited.json", "{" + ",\t".join(fields) + "}"
    path.write_bytes((text % stored).encode(encoding))
    expected = json.loads(text % stored)
    expected["decisions"].append(ENTRY)
    decision_file.add(str(path), [ENTRY, ENTRY])
    before, after = text.split("%s")
    found = path.read_bytes().decode(encoding)
    assert json.loads(found) == expected
    assert found.startswith(before + stored.strip()) and found.endswith(after)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("can_give_away", [True, False])
def test_a_rewrite_keeps_the_owner(tmp_path, monkeypatch, can_give_away):
    path = tmp_path / "board.json"
    path.touch()
    os.chown(str(path), 1234, 4321)
    if not can_give_away:
        monkeypatch.setattr(os, "fchown", lambda *_: os.close(-1))
    decision_file.add(str(path), [ENTRY])
    assert path.stat()[4:6] == (1234, 4321) and os.listdir(str(tmp_path)) == ["board.json"]
    assert json.loads(path.read_text())["decisions"] == [ENTRY]
