"""The recipes whose kernels only a real GPU can refuse."""

import pytest
import torch
import torch.nn.functional as F

import fallbackguard

from ..project.pages import recipe
from ..support import Lambda, assert_same, needs, needs_torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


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
