"""The recipes whose kernels only a real GPU can refuse."""

import pytest
import torch
import torch.nn.functional as F

import fallbackguard

from ..project.pages import recipe
from ..support import Lambda, assert_same, needs, needs_torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@needs("triton")
def test_only_triton_s_oversized_tile_falls_back(tmp_path):
    product = recipe("triton", tmp_path).product
    for k, n in [(32, 32), (512, 256), (32, 32), (512, 256)]:
        a, b = torch.rand(64, k).half().cuda(), torch.rand(k, n).half().cuda()
        assert_same(product(a, b), (a.float() @ b.float()).half(), 2e-3)
    assert [(r.op, r.route, r.calls) for r in fallbackguard.report()] == [("product", "gpu", 2)]


def heavy_kernel():
    """A kernel that keeps 96 values alive, which is too many for a block of 1024 threads."""
    names = [f"v{n}" for n in range(96)]
    lines = ["def heavy(points, out):"]
    lines += [f" {name} = points[{n}, 0]" for n, name in enumerate(names)]
    lines += [" for _ in range(len(out)):"]
    lines += [f"  {name} += {name} * {other}" for name, other in zip(names, names[1:] + names)]
    lines += [f" out[{n}] = {name}" for n, name in enumerate(names)]
    namespace = {"__name__": __name__}
    exec("\n".join(lines), namespace)
    return namespace["heavy"]


@needs("numba")
def test_a_numba_kernel_that_really_needs_too_many_registers(tmp_path):
    found, points = recipe("numba", tmp_path), torch.rand(3000, 3).numpy()
    healthy = found.squared_lengths(points)
    assert not fallbackguard.report()
    found.squared_lengths.__wrapped__.__globals__["kernel"] = found.cuda.jit(heavy_kernel())
    assert_same(torch.from_numpy(found.squared_lengths(points)), torch.from_numpy(healthy))
    assert "LAUNCH_OUT_OF_RESOURCES" in fallbackguard.report()[0].error


@needs("triton")
@needs_torch(getattr(torch, "compiler", None), "set_stance")
def test_a_generated_kernel_that_needs_too_much_shared_memory(tmp_path):
    from torch.nn.attention.flex_attention import flex_attention

    tiles = {"BLOCK_M": 256, "BLOCK_N": 256, "num_stages": 5}
    model = Lambda(lambda x: flex_attention(x, x, x, kernel_options=tiles))
    x = torch.rand(1, 1, 512, 256).half().cuda()
    found = recipe("compile", tmp_path).compiled(model)(x)
    assert_same(found, F.scaled_dot_product_attention(x, x, x), 1e-2)
    assert [record.route for record in fallbackguard.report()] == ["gpu"]
