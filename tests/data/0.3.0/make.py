"""Writes the files beside it, under Python 3.6 with torch 1.10.

Run it from the root of a checkout of release 0.3.0 (e9bd8dd), so that the release does the writing:

    scripts/in-env torch1.10 python PATH/TO/tests/data/0.3.0/make.py
"""

import contextlib
import functools
import operator
import os
import pickle
import re
import subprocess
import sys

import torch

import fallbackguard
from fallbackguard import guard, testing
from tests import support

checkout = os.path.dirname(os.path.dirname(os.path.abspath(fallbackguard.__file__)))
assert subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout).startswith(b"e9bd8dd")
here = os.path.dirname(os.path.abspath(__file__))

guards = {
    "function": guard(support.resize),
    "partial": guard(functools.partial(support.resize, mode="nearest"), name="mine", force=True),
    "twin": guard(support.resize, cpu=abs, also=["oom", re.compile("x+", re.I)], exclude=["topk"]),
    "version": guard(support.resize, gpu=operator.neg, prefer="gpu"),
    "module": guard(
        torch.nn.Upsample(None, 2.0, "bilinear", False),
        force=[support.RESIZE],
        prefer="gpu",
        strict=True,
        decisions="board.json",
    ),
}
with open(os.path.join(here, "guards.pickle"), "wb") as file:
    pickle.dump(guards, file, protocol=2)

path = os.path.join(here, "decisions.json")
with contextlib.suppress(FileNotFoundError):
    os.remove(path)
x = support.image(testing.device())
with testing.refuse("cumsum", "conv2d[dilated]", support.RESIZE, "eq"):
    with fallbackguard.enabled(decisions=path):
        x[:, :, 1:3].cumsum(1)
        torch.conv2d(x, x[:, :, :2, :2].contiguous(), dilation=2)
        support.resize(x)
        x.eq(True)
fallbackguard.reset()
with testing.refuse(support.RESIZE):
    guard(support.resize, cpu=support.resize, decisions=path)(x, "bilinear")
with testing.refuse("avg_pool2d_backward"), fallbackguard.enabled(decisions=path):
    torch.nn.functional.avg_pool2d(x.requires_grad_(), 2).sum().backward()

# A report names the caller's file, so the caller is compiled under a name that is not a real path.
PROGRAM = """\
import contextlib, json, pickle, torch, fallbackguard
from fallbackguard import testing
x = torch.ones(2, 3, 4, 5).to(testing.device())
model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Upsample(None, 2.0, "bilinear", False)))
with testing.refuse("cumsum"):
    for rows in (x, x, x[:1]):
        rows.cumsum(1)
    model(x)
with testing.refuse("tanh"), fallbackguard.enabled(strict=True):
    for _ in range(2):
        with contextlib.suppress(fallbackguard.FallbackError):
            x.tanh()
report = fallbackguard.report()
with open("report.pickle", "wb") as file:
    pickle.dump(report, file, protocol=2)
with open("report.json", "w") as file:
    print(json.dumps(report.to_dict(), indent=1), file=file)
"""
# A report names its host too, and `run` may write it from any of its processes.
NAME_THE_HOST = "import platform; platform.node = lambda: 'board'; "
program = NAME_THE_HOST + f"exec(compile({PROGRAM!r}, 'program.py', 'exec'))"
run = NAME_THE_HOST + "from fallbackguard._cli.main import main; main()"
flags = ["--force", support.RESIZE, "--exclude", "no_such_op", "--report", "run-report.json"]
subprocess.check_call(
    [sys.executable, "-c", run, "run", *flags, sys.executable, "-c", program],
    cwd=here,
    env=support.environment(),
)
