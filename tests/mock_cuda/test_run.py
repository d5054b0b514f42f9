"""`run` where there is a CUDA runtime to start."""

import json

import mock_cuda  # noqa: F401
import torch

from ..cli.test_run import test_children_are_guarded_and_counted_once  # noqa: F401
from ..support import python

RUN = ("-m", "fallbackguard", "run")


def test_a_healthy_service_that_is_killed_has_reported_its_gpu(tmp_path):
    source = """
import os, torch
print(torch.cuda._initialized, flush=True)
import mock_cuda
torch.empty(1, device="cuda")
os.kill(os.getpid(), 9)
"""
    done = python(*RUN, "--report", tmp_path / "r.json", "python", "-c", source)
    assert done.stdout == "False\n"
    origin = json.loads((tmp_path / "r.json").read_text())["origin"]
    assert origin["gpu"] == torch.cuda.get_device_name() != ""
