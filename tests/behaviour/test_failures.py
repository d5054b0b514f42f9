import json
import os
import re
import types

import pytest
import torch

import fallbackguard

from ..support import ROOT, fallen, image

with open(os.path.join(ROOT, "tests", "data", "errors.jsonl"), encoding="utf-8") as file:
    LINES = [json.loads(line) for line in file]
EVERYTHING = ["oom", "no_kernel", "launch_config"]
each_line = pytest.mark.parametrize(
    "line", LINES, ids=[f"{n}-{x['kind']}" for n, x in enumerate(LINES)]
)


def failing(line, **options):
    error = type(line["type"], (Exception,), {})(line["text"])

    def kernel(x):
        raise error

    return error, fallbackguard.guard(kernel, cpu=lambda x: x + 1, **options)


@each_line
@pytest.mark.parametrize("also", [[], ["oom"], ["no_kernel"], ["launch_config"], EVERYTHING])
def test_only_the_kinds_asked_for_are_rescued(device, line, also):
    error, kernel = failing(line, also=also)
    x = image(device)
    if line["kind"] in ["launch_resources"] + also:
        assert (kernel(x) == x + 1).all()
        assert [record.reason for record in fallbackguard.report()] == [line["kind"]]
    else:
        with pytest.raises(Exception) as caught:
            kernel(x)
        assert caught.value is error and not fallen()


@pytest.mark.parametrize("line", [line for line in LINES if line["kind"] == "fatal"])
def test_no_pattern_retries_a_dead_context(device, line):
    error, kernel = failing(line, also=[re.compile(".")])
    with pytest.raises(Exception) as caught:
        kernel(image(device))
    assert caught.value is error


def test_a_pattern_adds_a_kind(device):
    _, kernel = failing(
        {"type": "E", "text": "CUDNN_STATUS_NOT_SUPPORTED"}, also=[re.compile("CUDNN_")]
    )
    kernel(image(device))
    assert fallbackguard.report()[0].reason == "pattern"


@pytest.mark.parametrize(
    "text, also",
    [
        ("CUDA error: invalid argument", "launch_config"),
        ("Triton Error [CUDA]: invalid argument", "launch_config"),
        ("Too much shared memory required: 65260 vs 49152", "launch_config"),
        ("too wide", re.compile("too deep|(?P<launch_config>too wide)")),
    ],
)
def test_after_a_failure_that_depends_on_size_small_calls_stay_on_the_gpu(device, text, also):
    def kernel(x):
        if len(x) > 2:
            raise RuntimeError(text)
        return "gpu"

    guarded = fallbackguard.guard(kernel, cpu=lambda x: "cpu", also=[also])
    assert [guarded(image(device, size)) for size in (3, 2, 3)] == ["cpu", "gpu", "cpu"]
    assert fallbackguard.report()[0].reason == "launch_config"


def tiled(tries):
    def kernel(x, block=1):
        tries.append((len(x), block))
        if len(x) * block > 2:
            raise RuntimeError("out of resource: shared memory, Required: 9, Hardware limit: 1.")
        return "gpu"

    return kernel


def test_triton_s_limit_condemns_only_the_sizes_that_met_it(device):
    tries = []
    guarded = fallbackguard.guard(tiled(tries), cpu=lambda x, block: "cpu")
    calls = [(3, 1), (2, 1), (2, 8)]
    for _ in range(2):
        found = [guarded(image(device, size), block=block) for size, block in calls]
        assert found == ["cpu", "gpu", "cpu"]
    assert tries == [*calls, (2, 1)]
    assert [(r.reason, r.calls) for r in fallbackguard.report()] == [("launch_resources", 4)]


@pytest.mark.parametrize(
    "large, small",
    [
        ({"block": 64}, {"warps": 64}),
        ({"tile": (64, 64)}, {"tile": (8, 8)}),
        ({"tile": torch.Size([64])}, {"tile": torch.Size([8])}),
        ({"config": {"block": 64}}, {"config": {"block": 8}}),
        ({"config": types.SimpleNamespace(block=64)}, {"config": types.SimpleNamespace(block=8)}),
    ],
)
def test_a_size_may_be_anywhere_among_the_arguments(device, large, small):
    def kernel(x, **sizes):
        return tiled([])(x, block=8 if sizes == large else 1)

    guarded = fallbackguard.guard(kernel, cpu=lambda x, **sizes: "cpu")
    assert [guarded(image(device, 1), **sizes) for sizes in (large, small)] == ["cpu", "gpu"]


def test_a_stored_triton_limit_satisfies_strict_and_reroutes_no_small_call(device, tmp_path):
    def sizes_3_and_2(strict):
        fallbackguard.reset()
        options = {"strict": strict, "decisions": tmp_path / "decisions.json"}
        guarded = fallbackguard.guard(tiled([]), cpu=lambda x: "cpu", **options)
        return [guarded(image(device, size)) for size in (3, 2)]

    with pytest.raises(fallbackguard.FallbackError, match="strict=True"):
        sizes_3_and_2(strict=True)
    assert sizes_3_and_2(strict=False) == sizes_3_and_2(strict=True) == ["cpu", "gpu"]
