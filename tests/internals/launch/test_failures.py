"""Telling a failure's kind from its text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fallbackguard
from fallbackguard._launch.failures import classify, rescuable

from ...behaviour.test_failures import EVERYTHING, LINES, each_line
from ...support import REFUSED


@each_line
def test_each_real_text_gets_its_label(line):
    assert classify(line["text"]).kind == line["kind"]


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
