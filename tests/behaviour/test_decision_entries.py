"""What an entry of a decisions file says, and which calls it covers."""

import functools
import json

import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from ..support import RESIZE, assert_same, image, resize

FRAMES = {
    "whole": lambda x: x,
    "cropped": lambda x: x[:, :, 1:3, 1:4],
    "HWC": lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "board.json"


def entries(path):
    return json.loads(path.read_text())["decisions"]


def edit(path, drop=None, **fields):
    document = json.loads(path.read_text())
    document["decisions"][0].pop(drop, None)
    document["decisions"][0].update(fields)
    path.write_text(json.dumps(document))


def refusals(fn, x, path, op=RESIZE, **options):
    """How often a new process would try the GPU for this call."""
    fallbackguard.reset()
    healthy = fn(x)
    with refuse(op) as refused, enabled(decisions=path, **options):
        assert_same(fn(x), healthy)
    return refused.count


@pytest.mark.parametrize("recorded", FRAMES)
@pytest.mark.parametrize("met", FRAMES)
def test_strict_allows_any_layout_and_leaves_the_file_alone(device, path, log, recorded, met):
    refusals(resize, FRAMES[recorded](image(device)), path)
    before = path.read_text()
    count = refusals(resize, FRAMES[met](image(device)), path, strict=True)
    assert (count == 0) == ((recorded == "whole") == (met == "whole"))
    assert path.read_text() == before
    assert {each["extra"]["fallbackguard"]["event"] for each in log} == {"fallback"}


def test_a_healthy_layout_stays_on_the_gpu_unless_the_entry_names_none(device, path):
    x = image(device)
    refusals(torch.neg, FRAMES["cropped"](x), path, "neg")
    for expected in ([], ["neg"]):
        with enabled(decisions=path) as scope:
            fallbackguard.reset()
            x.neg()
        assert [record.op for record in scope.report()] == expected
        edit(path, drop="layout")


def test_an_entry_of_an_earlier_release_keeps_its_layout_and_its_numbered_options(device, path):
    x = image(device)
    refusals(resize, x, path)
    edit(path, options=["2=False", "contiguous"], layout="the owner's own note")
    assert refusals(resize, x, path, strict=True) == 0
    aligned = functools.partial(F.interpolate, size=7, mode="bilinear", align_corners=True)
    for fn, frame in ((resize, FRAMES["cropped"](x)), (aligned, x)):
        with pytest.raises(FallbackError, match="No entry in"):
            refusals(fn, frame, path, strict=True)


@pytest.mark.parametrize(
    "options, applies",
    [
        (["2=False"], True),
        (["2=False", "align_corners=False", "contiguous"], True),
        (["2=True"], False),
        (["1=False"], False),
        (["2=False", "strided"], False),
        ([""], False),
    ],
)
def test_a_numbered_option_must_have_the_argument_s_index_and_value(device, path, options, applies):
    refusals(resize, image(device), path)
    edit(path, drop="layout", options=options)
    assert (refusals(resize, image(device), path) == 0) == applies


def test_an_edited_option_means_what_it_says(device, path):
    x = image(device)
    refusals(resize, x, path)
    assert entries(path)[0]["options"] == ["align_corners=False"]
    edit(path, options=["align_corners=True"])
    aligned = functools.partial(F.interpolate, size=7, mode="bilinear", align_corners=True)
    assert refusals(aligned, x, path, strict=True) == 0
    with pytest.raises(FallbackError, match='"options": ."align_corners=False"'):
        refusals(resize, x, path, strict=True)


def test_a_backward_entry_names_its_arguments(device, path):
    with refuse(RESIZE + "_backward"), enabled(decisions=path):
        resize(image(device, grad=True)).sum().backward()
    assert entries(path)[0]["options"] == ["align_corners=False"]


class Scaler:
    @guard(cpu=lambda self, x, *settings: x)
    def scale(self, x, mode, *flags):
        return resize(x, mode)


def test_a_guarded_function_s_arguments_are_named_from_its_signature(device, path, monkeypatch):
    x = image(device)
    monkeypatch.setenv("FALLBACKGUARD_DECISIONS", str(path))
    with refuse(RESIZE):
        guard(resize, cpu=resize)(x, "bilinear")
        Scaler().scale(x, "bilinear", True, False)
    options = [entry["options"] for entry in entries(path)]
    assert options == [["mode=bilinear"], ["args[3]=True", "args[4]=False", "mode=bilinear"]]
    fallbackguard.reset()
    with refuse(RESIZE) as refused:
        guard(resize, cpu=resize, decisions=path, strict=True)(x, mode="bilinear")
    assert refused.count == 0


@pytest.mark.parametrize("layout", ["Contiguous", "channels_last", ["contiguous"]])
def test_an_unknown_layout_is_named_in_the_log(device, path, log, layout):
    refusals(resize, image(device), path)
    edit(path, layout=layout)
    assert refusals(resize, FRAMES["cropped"](image(device)), path, strict=True) == 0
    (message,) = [each["message"] for each in log if '"layout"' in each["message"]]
    assert f"{layout!r}, and not 'contiguous' or 'strided'" in message
