"""Writes the files beside it. Run it from the repository's root with release 0.1.0 (fd043d0) first
on the path, under Python 3.6 with torch 1.4: every later stack reads that pickle protocol."""

import functools
import json
import os
import pickle
import re

import torch

import fallbackguard
from fallbackguard import guard, testing
from tests import support

assert fallbackguard.__version__ == "0.1.0"
here = os.path.dirname(os.path.abspath(__file__))

guards = {
    "function": guard(support.resize),
    "partial": guard(functools.partial(support.resize, mode="bilinear"), name="mine", force=True),
    "twin": guard(support.resize, cpu=abs, also=["oom", re.compile("x")], exclude=["topk"]),
    "module": guard(torch.nn.Upsample(None, 2.0, "bilinear", False), prefer="gpu", strict=False),
}
with open(os.path.join(here, "guards.pickle"), "wb") as file:
    pickle.dump(guards, file, protocol=2)

path = os.path.join(here, "decisions.json")
x = support.image(testing.device(), grad=True)
with testing.refuse("cumsum", "conv2d[dilated]"), fallbackguard.enabled(decisions=path):
    x.cumsum(1)
    torch.conv2d(x, x[:, :, :2, :2].contiguous(), dilation=2)
with testing.refuse(support.RESIZE + "_backward"):
    guard(support.resize, decisions=path)(x).sum().backward()
with testing.refuse(support.RESIZE):
    guard(support.resize, decisions=path)(x.detach(), "bilinear")

fallbackguard.reset()
with fallbackguard.enabled(force=["neg"]):
    x.detach().neg()
report = fallbackguard.report()
with open(os.path.join(here, "report.pickle"), "wb") as file:
    pickle.dump(report, file, protocol=2)
with open(os.path.join(here, "report.json"), "w") as file:
    print(json.dumps(report.to_dict(), indent=1), file=file)
