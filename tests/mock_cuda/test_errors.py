"""Launches that old torch leaves unchecked, or reports with no cause."""

import ast
import re

import mock_cuda
import pytest
import torch
import torch.nn.functional as F

import fallbackguard
from fallbackguard import FallbackError, enabled, guard

from ..support import fallen, output_of
from .sweep import launches_of, refusing, run

INVALID_CONFIGURATION = 9
only_1_4 = pytest.mark.skipif(not torch.__version__.startswith("1.4"), reason="needs torch 1.4")


def kernel_of(name, direction, word):
    kernels = [line.partition(" ")[2] for line in launches_of(name, direction)]
    return next(kernel for kernel in reversed(kernels) if word in kernel)


@pytest.mark.parametrize(
    "name",
    [
        "index_select",
        "index",
        "index_add_",
        "sigmoid",
        "gather",
        "triu",
        "cumsum",
        "binary_cross_entropy",
        "where",
    ],
)
def test_an_op_that_cannot_be_rescued_is_named_and_its_cure_works(name):
    kernel = kernel_of(name, "backward", "")
    with pytest.raises(
        FallbackError, match=f"at the step of {name.rstrip('_')}"
    ) as caught, enabled():
        run(name, "cuda", "backward", kernel)
    cure = ast.literal_eval(re.search(r"force=(\[.*?\])", str(caught.value)).group(1))
    with enabled(force=cure):
        found, _ = run(name, "cuda", "backward", kernel)
    # The gradient of a tensor that was written to is a sum, which the mock's kernels cannot make.
    first = 1 if name.endswith("_") else 0
    assert all(map(torch.allclose, found[first:], run(name, "cpu", "backward")[0][first:]))


def test_garbage_never_reaches_grad():
    x, index = torch.rand(40, 8).cuda().requires_grad_(), torch.arange(30).cuda()
    with refusing(kernel_of("index_select", "backward", "indexAdd")), pytest.raises(FallbackError):
        guard(torch.index_select)(x, 0, index).backward(torch.ones(30, 8).cuda())
    assert x.grad is None


def grid_sample(x, grid):
    return F.grid_sample(x, grid, align_corners=False)


@pytest.mark.parametrize("wrap", [guard, enabled()], ids=["guard", "enabled"])
def test_an_unchecked_launch_is_blamed_on_its_own_op(wrap):
    given = torch.rand(1, 2, 4, 4), torch.rand(1, 6, 6, 2)
    with refusing(kernel_of("grid_sample 2d", "forward", "grid_sampler")):
        found = wrap(grid_sample)(*(tensor.cuda() for tensor in given))
    assert torch.equal(found.cpu(), grid_sample(*given)) and len(fallen()) == 1


@pytest.mark.parametrize("wrap", [guard, enabled()], ids=["guard", "enabled"])
def test_unpooling_is_rescued_but_a_bad_index_is_still_an_error(wrap):
    x, index = F.max_pool2d(torch.rand(1, 2, 8, 8), 2, return_indices=True)
    unpool = wrap(F.max_unpool2d)
    with refusing(kernel_of("max_unpool2d", "forward", "unpool")):
        with pytest.raises(FallbackError, match="invalid max index"):
            unpool(x.cuda(), (index + 99).cuda(), 2)
        assert not fallen()
        assert torch.equal(unpool(x.cuda(), index.cuda(), 2).cpu(), F.max_unpool2d(x, index, 2))


@only_1_4
@pytest.mark.parametrize("wrap", [guard, enabled()], ids=["guard", "enabled"])
def test_an_earlier_launch_s_mistake_is_not_taken_for_a_refusal(wrap):
    x = torch.rand(1, 2, 8, 8).cuda()
    mock_cuda.set_error(INVALID_CONFIGURATION)
    with pytest.raises(RuntimeError, match="error code 0") as caught:
        wrap(F.max_pool2d)(x, 2)
    assert not isinstance(caught.value, FallbackError) and not fallbackguard.report()


def test_a_program_that_ends_with_a_backward_pass_exits_cleanly():
    source = """
import mock_cuda, torch, fallbackguard
fallbackguard.enable()
torch.nn.functional.max_pool2d(torch.rand(1, 1, 4, 4).cuda().requires_grad_(), 2).sum().backward()
print("done")
"""
    assert output_of("-c", source) == "done\n"


def test_the_import_table_is_left_as_it_was():
    source = """
import ctypes, os, mock_cuda, torch, fallbackguard
from fallbackguard._launch.libraries import Library
path = os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cuda.so")
library = Library.if_loaded(path)
slot = library and ctypes.c_void_p.from_address(dict(library.imports())["cudaPeekAtLastError"])
assert Library.if_loaded(__name__) is None
before = slot and slot.value
with fallbackguard.enabled():
    assert not os.path.exists(path) or slot.value != before
print(before == (slot and slot.value))
"""
    assert output_of("-c", source) == "True\n"


def test_the_doctor_finds_unchecked_and_vague_failures():
    source = """
import mock_cuda, torch
from fallbackguard._cli import checkup, probes
mock_cuda.refuse("grid_sampler_2d_kernel|max_pool_forward|MaxPoolForward")
for probe in probes.PROBES:
    if probe.op in ("grid_sampler", "max_pool2d"):
        finding = checkup.examine(probe, torch.device("cuda", 0))[0]
        print(finding["status"] in ("refused", "silent"), finding["rescue"])
"""
    assert output_of("-c", source).splitlines() == ["True fallbackguard run script.py"] * 2
