import json
import os

import pytest

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from ..support import RESIZE, assert_same, image, resize


@pytest.fixture
def path(tmp_path, device):
    """A file that lists the resize, and a process that has forgotten it."""
    path = tmp_path / "decisions.json"
    with refuse(RESIZE), enabled(decisions=path):
        resize(image(device))
    fallbackguard.reset()
    return path


def refusals(device, path, **options):
    x = image(device, 1, 2, 3, 3)
    healthy = resize(x)
    with refuse(RESIZE) as refused, enabled(decisions=path, **options):
        assert_same(resize(x), healthy)
    return refused.count


def test_a_listed_op_is_skipped_from_its_first_call_and_passes_strict(device, path):
    assert refusals(device, path, strict=True) == 0
    with refuse("neg"), enabled(decisions=path, strict=True), pytest.raises(FallbackError):
        image(device).neg()


def test_a_guard_keeps_decisions(device, tmp_path):
    for expected in (True, False):
        fallbackguard.reset()
        with refuse(RESIZE) as refused:
            guard(resize, decisions=tmp_path / "new" / "d.json")(image(device))
        assert bool(refused.count) == expected


def test_the_first_format_opens(device, path, tmp_path):
    (current,) = json.loads(path.read_text())["decisions"]
    stored = {
        "format": "fallbackguard-decisions",
        "version": 1,
        "decisions": [
            {
                "op": "aten::upsample_bilinear2d",
                "dtype": "float32",
                "options": ["2=False", "contiguous"],
                "reason": "launch_resources",
                "environment": current["environment"],
            }
        ],
    }
    assert set(stored["decisions"][0]["environment"]) == {"gpu", "torch", "cuda"}
    (tmp_path / "d.json").write_text(json.dumps(stored))
    assert refusals(device, tmp_path / "d.json") == 0


@pytest.mark.parametrize("field", ["gpu", "torch", "cuda", "extension"])
def test_an_entry_from_other_software_is_kept_but_not_applied(device, path, field):
    document = json.loads(path.read_text())
    document["decisions"][0]["environment"][field] = "another"
    document["note"] = "mine"
    path.write_text(json.dumps(document))
    assert refusals(device, path) > 0
    after = json.loads(path.read_text())
    assert len(after["decisions"]) == 2 and after["decisions"][0] == document["decisions"][0]
    assert after["note"] == "mine"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_loads(device, path, encoding):
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert refusals(device, path) == 0


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda text: text[:-9], "not valid JSON"),
        (lambda text: "[" * 100000, "not valid JSON"),
        (lambda text: "[]", '"format"'),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer fallbackguard"),
        (lambda text: text.replace('"version": 1', '"version": 1, "version": 1'), "twice"),
        (lambda text: text.replace('"dtype"', '"type"'), 'decision 1 needs "dtype"'),
        (lambda text: text.replace('"align_corners=False"', "[]"), "must hold strings"),
        (lambda text: text.replace("launch_resources", "oom"), '"reason"'),
        (lambda text: text + " " * 2**20, "limit of 1048576 bytes"),
    ],
)
def test_a_bad_file_is_explained_once_and_never_overwritten(device, path, log, damage, cause):
    path.write_text(damage(path.read_text()))
    before = path.read_bytes()
    assert refusals(device, path) > 0
    (message,) = [
        r["message"] for r in log if r["extra"]["fallbackguard"]["event"] == "decisions_file"
    ]
    assert cause in message and str(path) in message and path.read_bytes() == before


@pytest.mark.parametrize("trouble", ["full", "read-only", "at the limit"])
def test_a_disk_in_trouble_never_stops_the_model(device, path, log, monkeypatch, trouble):
    def no_space(descriptor):
        raise OSError(28, "No space left on device")

    if trouble == "at the limit":
        text = json.dumps(dict(json.loads(path.read_text()), note="PADDING"))
        path.write_text(text.replace("PADDING", "x" * (2**20 - len(text) + len("PADDING"))))
    before = path.read_bytes()
    if trouble == "full":
        monkeypatch.setattr(os, "fsync", no_space)
    elif trouble == "read-only":
        path.chmod(0o444)
    with refuse("neg"), enabled(decisions=path):
        image(device).neg()
    assert "Cannot write" in log[-2]["message"]
    assert path.read_bytes() == before and os.listdir(str(path.parent)) == [path.name]


def test_out_of_memory_is_never_stored(device, tmp_path):
    def kernel(x):
        raise RuntimeError("CUDA out of memory.")

    guard(kernel, cpu=abs, also=["oom"], decisions=tmp_path / "d.json")(image(device))
    assert not os.listdir(str(tmp_path))
