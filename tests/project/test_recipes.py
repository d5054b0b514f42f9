"""The docs' recipes, each as it stands. Those that need a GPU to fail are in tests/gpu too."""

import contextlib
import glob
import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
import torch

import fallbackguard

from ..support import (
    REFUSED,
    RESIZE,
    Lambda,
    assert_same,
    environment,
    needs,
    needs_torch,
    out_of_resources,
    output_of,
    python,
    write,
)
from .pages import blocks_of, recipe, saved


@needs("mxnet")
def test_mxnet_s_proposal(monkeypatch, tmp_path):
    import mxnet as mx

    waits = []

    def refused(array):
        waits.append(array)
        raise mx.MXNetError(
            "[20:24:32] src/operator/contrib/proposal.cu:495: Check failed: "
            "error == cudaSuccess (7 vs. 0)  " + REFUSED
        )

    scores, deltas = (mx.nd.array(torch.rand(1, n, 8, 8).numpy()) for n in (24, 48))
    arrays, options = (
        (scores, deltas / 10, mx.nd.array([[128, 128, 1]])),
        {"rpn_post_nms_top_n": 20},
    )
    healthy, proposal = (
        mx.nd.contrib.Proposal(*arrays, **options).asnumpy(),
        recipe("mxnet", tmp_path).proposal,
    )
    monkeypatch.setattr(mx.nd.NDArray, "wait_to_read", refused)
    for _ in range(2):
        assert (proposal(*arrays, **options).asnumpy() == healthy).all()
    assert len(waits) == 1 and [(r.op, r.calls) for r in fallbackguard.report()] == [
        ("proposal", 2)
    ]


@needs("cupy")
def test_a_cupy_kernel_that_really_needs_too_many_registers(tmp_path):
    import cupy

    found = recipe("cupy", tmp_path)
    rows = cupy.random.rand(1024, 96, dtype=cupy.float32)
    with pytest.raises(Exception, match="LAUNCH_OUT_OF_RESOURCES"):
        found.mix.__wrapped__(rows, 3)
    healthy = cupy.concatenate([found.mix(part, 3) for part in cupy.split(rows, 8)])
    assert not fallbackguard.report()
    assert cupy.allclose(found.mix(rows, 3), healthy) and fallbackguard.report()[0].op == "mix"


@needs("torch_cluster")
def test_wrapping_radius(device, tmp_path):
    radius, x = recipe("radius", tmp_path).radius, torch.rand(30, 3).to(device)
    with fallbackguard.enabled(force=["radius"] if device.type == "cpu" else []):
        healthy = radius(x, x, 0.4)
    with fallbackguard.testing.refuse("radius"):
        assert_same(radius(x, x, 0.4), healthy)
    assert fallbackguard.report()[0].op == "radius"


@needs("triton")
@needs_torch(getattr(torch, "compiler", None), "set_stance")  # An older Triton has no interpreter.
def test_triton_in_its_interpreter(tmp_path):
    saved("triton", tmp_path)
    source = """
import fallbackguard, torch, triton_recipe
from triton.runtime.errors import OutOfResources

def limit(a, b, out, M, K, N, **options):
    if K > 32:
        raise OutOfResources(K, 32, "shared memory")

triton_recipe.kernel.add_pre_run_hook(limit)
for k in (32, 64, 16, 64):
    a, b = torch.rand(16, k), torch.rand(k, 32)
    assert torch.allclose(triton_recipe.product(a, b), a @ b)
print([(record.op, record.calls) for record in fallbackguard.report()])
"""
    assert output_of("-c", source, cwd=tmp_path, TRITON_INTERPRET="1") == "[('product', 2)]\n"


@needs("numba")
def test_numba_in_its_simulator(tmp_path):
    saved("numba", tmp_path)
    source = """
import fallbackguard, numpy, numba_recipe

class Refused:
    def __getitem__(self, sizes):
        raise OSError("[701] Call to cuLaunchKernel results in CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")

points = numpy.arange(30, dtype="float32").reshape(10, 3)
healthy = numba_recipe.squared_lengths(points)
assert healthy[1] == 9 + 16 + 25 and not fallbackguard.report()
numba_recipe.kernel = Refused()
assert (numba_recipe.squared_lengths(points) == healthy).all()
print(fallbackguard.report()[0].op)
"""
    assert output_of("-c", source, cwd=tmp_path, NUMBA_ENABLE_CUDASIM="1") == "squared_lengths\n"


@needs_torch(getattr(torch, "compiler", None), "set_stance")
def test_a_compiled_model(tmp_path, monkeypatch):
    real, x = torch.compile, torch.rand(3)
    monkeypatch.setattr(torch, "compile", lambda model: real(model, backend=out_of_resources))
    assert_same(recipe("compile", tmp_path).compiled(Lambda(torch.cos))(x), x.cos())
    assert [record.op for record in fallbackguard.report()] == ["compiled Lambda"]


def test_pytest_s_fixture_and_that_it_needs_its_reset(tmp_path):
    saved("pytest", tmp_path)
    source = (tmp_path / "pytest_recipe.py").read_text()
    write(tmp_path / "without.py", source.replace("fallbackguard.reset()", ""))
    done = python("-m", "pytest", "-rf", "pytest_recipe.py", "without.py", cwd=tmp_path)
    assert "1 failed, 3 passed" in done.stdout
    assert "FAILED without.py::test_nothing_falls_back" in done.stdout


APP = """
import sys, time, torch
from fallbackguard import testing
from tests.support import RESIZE, image, resize
with testing.refuse(RESIZE):
    resize(image(testing.device())[:, :, :, int("cropped" in sys.argv) :])
print("served", flush=True)
time.sleep(600 if sys.argv[0] == "serve.py" and not sys.argv[1:] else 0)
"""


def processes_in(folder):
    for link in glob.glob("/proc/[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == str(folder):
                yield int(link.split("/")[2])


def test_the_service_reports_when_each_of_its_processes_is_stopped(tmp_path):
    (unit,) = blocks_of("recipes.md", "ini")
    command = re.search("ExecStart=(.*)", unit.replace("\\\n", "")).group(1)
    places = {"/usr/bin/python3": sys.executable, "/var/lib/detector": str(tmp_path)}
    for old, new in {**places, "%H": "nano", "${INVOCATION_ID}": "1"}.items():
        command = command.replace(old, new)
    write(tmp_path / "serve.py", APP)
    output_of(
        "-m", "fallbackguard", "run", "--decisions", "board.json", "serve.py", "once", cwd=tmp_path
    )

    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    service = subprocess.Popen(shlex.split(command), cwd=str(tmp_path), env=environment(), **pipes)
    assert service.stdout.readline() == b"served\n"
    for pid in list(processes_in(tmp_path)):  # systemd signals every process of a service.
        os.kill(pid, signal.SIGTERM)
    journal = service.communicate()[1].decode()
    assert service.returncode == -signal.SIGTERM and f"\n{RESIZE}  " in journal
    assert json.loads((tmp_path / "nano-1.json").read_text())["records"][0]["op"] == RESIZE


@pytest.mark.slow
def test_the_walk_through_s_commands(tmp_path):
    write(tmp_path / "app.py", APP)
    lines = "".join(blocks_of("walkthrough.md", "sh")).splitlines()
    commands = [
        shlex.split(line, comments=True) for line in lines if line.startswith("fallbackguard")
    ]
    assert REFUSED in python("app.py", cwd=tmp_path).stderr and len(commands) > 4
    (tmp_path / "reports").mkdir()
    for command in commands:
        if command[1] == "report":
            (tmp_path / "report.json").rename(tmp_path / "reports" / "one.json")
            command[2:] = glob.glob(str(tmp_path / command[2]))
        if "--strict" in command:
            command.append("cropped")
        done = python("-m", *command, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert command[1] == "doctor" or RESIZE in done.stdout + done.stderr
