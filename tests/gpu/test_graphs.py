"""Rescues that are captured in a CUDA graph, and replayed on new values."""

import ctypes
import os

import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled, guard

from ..support import RESIZE, ROOT, assert_same, image, resize
from . import rig

pytestmark = rig.needs_rig


def replayed(fn, x):
    """What a graph of `fn` gives once `x` holds other values."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fn(x)
    x.uniform_()
    graph.replay()
    return result


def mix(x, threads=1024):
    rows, stream = x.clone(), torch.cuda.current_stream().cuda_stream
    library = ctypes.CDLL(os.path.join(ROOT, "build", "careless.so"))
    library.mix_or_exit(ctypes.c_void_p(rows.data_ptr()), threads, ctypes.c_void_p(stream))
    return rows


def test_a_narrowed_kernel_is_captured():
    x = image("cuda")
    with rig.refusing(RESIZE, over=128), enabled(prefer="gpu"):
        resize(x)
        found = replayed(resize, x)
    assert torch.equal(found, resize(x))
    assert [(r.route, r.calls) for r in fallbackguard.report()] == [("relaunch", 2)]


def test_a_gpu_substitute_is_captured():
    x = image("cuda")
    with enabled(prefer="gpu", force=[RESIZE]):
        resize(x)
        found = replayed(resize, x)
    assert_same(found, resize(x))


def test_the_user_s_gpu_substitute_is_captured():
    x = image("cuda")
    assert torch.equal(replayed(guard(resize, gpu=torch.neg, force=True), x), -x)


def test_a_recompiled_kernel_is_captured():
    x = torch.rand(2048, 96).cuda()
    with enabled():
        mix(x)
        found = replayed(mix, x)
    assert torch.equal(found, mix(x, 256))


def test_a_kernel_that_is_first_refused_in_the_capture_is_named():
    x = torch.rand(2048, 96).cuda()
    healthy = mix(x, 256)
    with pytest.raises(FallbackError, match="greedy_mix"), enabled():
        replayed(mix, x.clone())
    with enabled():
        assert torch.equal(mix(x), healthy)
