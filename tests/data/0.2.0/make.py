"""Writes the files beside it, under Python 3.6 with torch 1.4.

Run it from the root of a checkout of release 0.2.0 (805ba34), so that the release does the writing:

    scripts/in-env torch1.4 python PATH/TO/tests/data/0.2.0/make.py
"""

import contextlib
import functools
import json
import operator
import os
import pickle
import re
import subprocess

import layers
import torch

import fallbackguard
from fallbackguard import guard, testing
from tests import support

checkout = os.path.dirname(os.path.dirname(fallbackguard.__file__))
assert subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout).startswith(b"805ba34")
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
x = support.image(testing.device(), grad=True)
with testing.refuse("cumsum", "conv2d[dilated]"), fallbackguard.enabled(decisions=path):
    x.cumsum(1)
    torch.conv2d(x, x[:, :, :2, :2].contiguous(), dilation=2)
with testing.refuse(support.RESIZE + "_backward"):
    guard(support.resize, decisions=path)(x).sum().backward()
with testing.refuse(support.RESIZE):
    guard(support.resize, decisions=path)(x.detach(), "bilinear")
layers.errors.append(RuntimeError("CUDA error: " + support.REFUSED))
guard(layers.double, decisions=path)(x).sum().backward()

# A report names the caller's file, so the caller is compiled under a name that is not a real path.
PROGRAM = """\
with testing.refuse("cumsum"), fallbackguard.enabled(force=[RESIZE], exclude=["no_such_op"]):
    for rows in (x, x, x[:1]):
        rows.cumsum(1)
    x.cumsum(1)
    torch._C._nn.upsample_bilinear2d(x, (7, 9), False)
with testing.refuse("tanh"), fallbackguard.enabled(strict=True):
    for _ in range(2):
        with contextlib.suppress(fallbackguard.FallbackError):
            x.tanh()
"""
fallbackguard.reset()
exec(compile(PROGRAM, "program.py", "exec"), dict(globals(), x=x.detach(), RESIZE=support.RESIZE))
report = fallbackguard.report()
with open(os.path.join(here, "report.pickle"), "wb") as file:
    pickle.dump(report, file, protocol=2)
with open(os.path.join(here, "report.json"), "w") as file:
    print(json.dumps(report.to_dict(), indent=1), file=file)
