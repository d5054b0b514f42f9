"""Every mode of resizing, rescued in each pass, against the healthy GPU."""

import itertools
from typing import NamedTuple, Optional, Union

import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import FallbackError, enabled
from fallbackguard._substitutes import GPU_SUBSTITUTES

from ..support import assert_same, needs_torch
from .rig import needs_rig, refusing

pytestmark = [needs_rig, needs_torch(torch, "compile")]

# Each op, with the mode and the number of axes that lead to it.
OPS = {
    **{f"upsample_nearest{dims}d": ("nearest", dims) for dims in (1, 2, 3)},
    **{f"_upsample_nearest_exact{dims}d": ("nearest-exact", dims) for dims in (1, 2, 3)},
    "upsample_linear1d": ("linear", 1),
    "upsample_bilinear2d": ("bilinear", 2),
    "upsample_trilinear3d": ("trilinear", 3),
    "upsample_bicubic2d": ("bicubic", 2),
    "_upsample_bilinear2d_aa": ("bilinear", 2),
    "_upsample_bicubic2d_aa": ("bicubic", 2),
}
SCALED = [(20, 1.01), (20, 1.04), (20, 2.01), (37, 0.7), (61, 1.3), (26, 224 / 26), (8, 0.5)]
SIZED = [(26, 224), (14, 46), (2, 41), (8, 16), (5, 1)]


class Case(NamedTuple):
    old: int  # The size of the last axis. The others have 3 pixels.
    target: Union[int, float]  # The last axis's new size, or its scale.
    other_scale: float
    aligned: Optional[bool]
    dtype: torch.dtype
    is_channels_last: bool


def cases_of(op):
    mode, dims = OPS[op]
    kinds = [(False, torch.float32), (True, torch.float32), (False, torch.float64)]
    if "nearest" in mode:
        kinds = [(None, each) for each in (torch.float32, torch.float64, torch.half, torch.uint8)]
    others, layouts = ([2.0, 1.2], [False, True]) if dims > 1 else ([2.0], [False])
    every = itertools.product(SCALED + SIZED, others, kinds, layouts)
    return [Case(*axis, other, *kind, is_last) for axis, other, kind, is_last in every]


def may_be_declined(op, case):
    """Whether the limits of the CPU's linear and antialiased kernels apply to the case."""
    if "_aa" in op and case.target == 1:
        return True
    if op not in ("upsample_trilinear3d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
        return False
    if case.aligned or isinstance(case.target, int):
        return False
    return case.other_scale == 1.2 or int(case.old * case.target) == case.old


def whole_numbers(shape, case):
    """Values whose sums are exact in every dtype, the same at each call."""
    x = torch.randint(8, tuple(shape), generator=torch.Generator().manual_seed(0))
    if case.is_channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.to(case.dtype).cuda()


def resized(op, case):
    """Return the result, and the input's gradient if it can have one."""
    mode, dims = OPS[op]
    x = whole_numbers([2, 4, *[3] * (dims - 1), case.old], case)
    x.requires_grad_(x.is_floating_point())
    if isinstance(case.target, int):
        how = {"size": [int(3 * case.other_scale)] * (dims - 1) + [case.target]}
    else:
        how = {"scale_factor": [case.other_scale] * (dims - 1) + [case.target]}
    out = F.interpolate(x, mode=mode, align_corners=case.aligned, antialias="_aa" in op, **how)
    if not x.requires_grad:
        return {"result": out}
    (gradient,) = torch.autograd.grad(out, x, whole_numbers(out.shape, case))
    return {"result": out.detach(), "gradient": gradient}


def faults(op, case, healthy):
    try:
        rescued = resized(op, case)
    except FallbackError as error:
        return [] if may_be_declined(op, case) else [str(error).splitlines()[0]]
    found = []
    for name, expected in healthy.items():
        actual, expected = rescued[name].cpu(), expected.cpu()
        gap = (actual.double() - expected.double()).abs().max().item()
        if not gap <= (0 if "nearest" in op else 2e-4 * expected.abs().max().item()):
            found.append(f"the {name} is off by {gap:.3g}")
        if actual.dtype != expected.dtype:
            found.append(f"the {name} is in {actual.dtype}")
    if rescued["result"].is_contiguous() != healthy["result"].is_contiguous():
        found.append("the result has another layout")
    return found


@pytest.mark.parametrize("op", OPS)
def test_a_rescued_resize_matches_the_gpu(op):
    healthy = {case: resized(op, case) for case in cases_of(op)}
    wrong = []
    for forced, prefer in itertools.product([op, f"{op}_backward"], ["cpu", "gpu"]):
        fallbackguard.reset()
        # With no GPU substitute, both values of `prefer` lead to the CPU.
        step = 1 if prefer == "cpu" or f"aten::{forced}" in GPU_SUBSTITUTES else 7
        with enabled(force=[forced], prefer=prefer):
            for case, expected in list(healthy.items())[::step]:
                for fault in faults(op, case, expected):
                    wrong.append(f"{forced}, prefer={prefer}, {tuple(case)}: {fault}")
        if not fallbackguard.report():
            wrong.append(f"{forced}, prefer={prefer}: nothing was rescued")
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)


@pytest.mark.parametrize("refused", ["upsample_nearest", "upsample_nearest2d_backward"])
@pytest.mark.parametrize("old, target", [(20, 2.01), (26, 224)])
def test_a_refused_nearest_resize_matches_the_gpu(refused, old, target):
    op, case = "upsample_nearest2d", Case(old, target, 2.0, None, torch.float32, False)
    healthy = list(resized(op, case).values())
    with refusing(refused), enabled():
        assert_same(list(resized(op, case).values()), healthy, 0)
    assert [record.route for record in fallbackguard.report()] == ["cpu"]
