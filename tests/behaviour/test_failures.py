import json
import os
import re
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fallbackguard
from fallbackguard._launch.failures import classify, rescuable

from ..support import REFUSED, ROOT, fallen, image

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
def test_each_real_text_gets_its_label(line):
    assert classify(line["text"]).kind == line["kind"]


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


@pytest.mark.parametrize("code", [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911])
def test_fatal_codes_are_known_by_number(code):
    assert classify(f"cuda execution failed with error {code}").kind == "fatal"


def test_an_external_device_s_error_is_fatal_as_cuda_spells_it():
    said = "CUDA error: an async error has occured in external entity outside of CUDA"
    assert classify(said).kind == "fatal"


noise = st.text(st.characters(blacklist_categories=("Cs",)), max_size=40)


@given(st.sampled_from(LINES), noise, noise)
def test_wrapping_a_text_keeps_its_kind(line, before, after):
    assert classify(f"{before}\n{line['text']}\n{after}").kind == line["kind"]


@given(st.sampled_from([line for line in LINES if line["kind"] == "fatal"]), st.sampled_from(LINES))
def test_a_dead_context_outranks_whatever_else_is_said(fatal, other):
    for text in (f"{fatal['text']}\n{other['text']}", f"{other['text']}\n{fatal['text']}"):
        assert rescuable(RuntimeError(text), EVERYTHING) is None


def test_our_own_errors_and_unprintable_ones_are_not_failures():
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    assert rescuable(fallbackguard.FallbackError(REFUSED), ()) is None
    assert rescuable(Unprintable(), ()) is None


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


@pytest.mark.parametrize(
    "text, kind",
    [
        ("Allocation on device ", "oom"),
        ("torch.OutOfMemoryError: Allocation on device 0 would exceed allowed memory.", "oom"),
        ("HIP out of memory. Tried to allocate 20.00 MiB.", "oom"),
        ("[1] Call to cuLaunchKernel results in CUDA_ERROR_INVALID_VALUE", "launch_config"),
        ("CUDA error: too many blocks in cooperative launch", "launch_config"),
        ("Failed to set maximum shared memory size (requested 70000 bytes)", "launch_config"),
        ("Failed to set the allowed dynamic shared memory size to 70000", "launch_config"),
        ("Triton Error [HIP]:  Code: 1, Messsage: invalid argument", "launch_config"),
        ("CUDA error: device kernel image is invalid", "no_kernel"),
        ("expected an allocation on device 0", "other"),
    ],
)
def test_other_runtimes_and_libraries_have_their_own_words(text, kind):
    assert classify(text).kind == kind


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


def test_in_a_decisions_file_it_satisfies_strict_and_reroutes_no_small_call(device, tmp_path):
    def sizes_3_and_2(strict):
        fallbackguard.reset()
        options = {"strict": strict, "decisions": tmp_path / "decisions.json"}
        guarded = fallbackguard.guard(tiled([]), cpu=lambda x: "cpu", **options)
        return [guarded(image(device, size)) for size in (3, 2)]

    with pytest.raises(fallbackguard.FallbackError, match="strict=True"):
        sizes_3_and_2(strict=True)
    assert sizes_3_and_2(strict=False) == sizes_3_and_2(strict=True) == ["cpu", "gpu"]
