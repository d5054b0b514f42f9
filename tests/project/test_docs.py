"""The docs' code. Every Python block that is no recipe runs as it stands."""

import os
import re

import pytest

from fallbackguard._cli.forecast import table

from ..support import ROOT, output_of, write
from .pages import BLOCK, PAGES, read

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


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(not key for key, _ in BLOCK.findall(read(page)))],
    ids=lambda page: os.path.basename(str(page)),
)
def test_the_code_runs(page, tmp_path):
    blocks = [code for key, code in BLOCK.findall(read(page)) if not key]
    output_of(write(tmp_path / "page.py", "\n".join([PRELUDE, *blocks])), cwd=tmp_path)


def test_links_lead_somewhere():
    prose = {page: BLOCK.sub("", read(page)) for page in PAGES}
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", prose[page])
    ]
    assert links
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = os.path.join(os.path.dirname(page), path) if path else page
        assert os.path.exists(target), (page, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def float32_refusals():
    """The lines of the Jetson page's table, from the shipped one."""

    def cell(rows):
        counts = sorted({int(row.registers) for row in rows})
        if not counts:
            return ""
        text = f"{counts[0]} to {counts[-1]}" if counts[1:] else str(counts[0])
        return text + ("" if rows[0].threads == "1024" else f", at {rows[0].threads}")

    by_version = [
        [row for row in table.rows_for(version) if row.dtype == "float32"]
        for version in table.TORCH_VERSIONS
    ]
    for op, direction in sorted({(r.op, r.direction) for rows in by_version for r in rows}):
        cells = [
            cell([row for row in rows if (row.op, row.direction) == (op, direction)])
            for rows in by_version
        ]
        yield f"| `{op}` | {direction} | {' | '.join(cells)} |"


def test_the_jetson_page_has_the_shipped_table():
    lines = read(os.path.join(ROOT, "docs", "jetson.md")).splitlines()
    found = [line for line in lines if re.match(r"\| `\w+` \| (forward|backward) \|", line)]
    assert found == list(float32_refusals())
