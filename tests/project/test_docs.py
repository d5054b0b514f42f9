"""The docs' code. Recipes get a test each; every other Python block runs as it stands."""

import glob
import os
import re
import types

import pytest
import torch

import fallbackguard

from ..support import REFUSED, ROOT, assert_same, needs, output_of, write

PAGES = [os.path.join(ROOT, "README.md")] + sorted(glob.glob(os.path.join(ROOT, "docs", "*.md")))
BLOCK = re.compile(r"(?:<!-- recipe: (\w+) -->\n)?```python\n(.*?)```", re.DOTALL)
# What the docs take for granted.
PRELUDE = """
import torch, fallbackguard as _library
_device = _library.testing.device()
model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 2, 1), torch.nn.Upsample(None, 2.0, "bilinear", False)
).to(_device)
batch = torch.rand(1, 3, 4, 4).to(_device)
loader = [batch]
"""


def read(page):
    with open(page, encoding="utf-8") as file:
        return file.read()


def recipe(name):
    (source,) = [code for page in PAGES for key, code in BLOCK.findall(read(page)) if key == name]
    namespace = {"__name__": "recipe"}
    exec(source, namespace)
    return types.SimpleNamespace(**namespace)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(not key for key, _ in BLOCK.findall(read(page)))],
    ids=lambda page: os.path.basename(str(page)),
)
def test_the_code_runs(page, tmp_path):
    blocks = [code for key, code in BLOCK.findall(read(page)) if not key]
    output_of(write(tmp_path / "page.py", "\n".join([PRELUDE, *blocks])), cwd=tmp_path)


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", read(page))
    ]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = os.path.join(os.path.dirname(page), path) if path else page
        assert os.path.exists(target), (page, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@needs("mxnet")
def test_mxnet_s_proposal(monkeypatch):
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
        recipe("mxnet").proposal,
    )
    monkeypatch.setattr(mx.nd.NDArray, "wait_to_read", refused)
    for _ in range(2):
        assert (proposal(*arrays, **options).asnumpy() == healthy).all()
    assert len(waits) == 1 and [(r.op, r.calls) for r in fallbackguard.report()] == [
        ("proposal", 2)
    ]


@needs("cupy")
def test_a_cupy_kernel_that_really_needs_too_many_registers():
    import cupy

    found = recipe("cupy")
    rows = cupy.random.rand(1024, 96, dtype=cupy.float32)
    with pytest.raises(Exception, match="LAUNCH_OUT_OF_RESOURCES"):
        found.mix.__wrapped__(rows, 3)
    healthy = cupy.concatenate([found.mix(part, 3) for part in cupy.split(rows, 8)])
    assert not fallbackguard.report()
    assert cupy.allclose(found.mix(rows, 3), healthy) and fallbackguard.report()[0].op == "mix"


@needs("torch_cluster")
def test_wrapping_radius(device):
    radius, x = recipe("radius").radius, torch.rand(30, 3).to(device)
    with fallbackguard.enabled(force=["radius"] if device.type == "cpu" else []):
        healthy = radius(x, x, 0.4)
    with fallbackguard.testing.refuse("radius"):
        assert_same(radius(x, x, 0.4), healthy)
    assert fallbackguard.report()[0].op == "radius"
