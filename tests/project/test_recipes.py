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


@needs("torch_cluster")
def test_wrapping_radius(device, tmp_path):
    radius, x = recipe("radius", tmp_path).radius, torch.rand(30, 3).to(device)
    with fallbackguard.enabled(force=["radius"] if device.type == "cpu" else []):
        healthy = radius(x, x, 0.4)
    with fallbackguard.testing.refuse("radius"):
        assert_same(radius(x, x, 0.4), healthy)
    assert fallbackguard.report()[0].op == "radius"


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
