"""CPU corrections, with no GPU. torch's fake CUDA tensors know which layouts its kernels leave."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fallbackguard._core.ops import op_for
from fallbackguard._cpu import round_trip
from fallbackguard._substitutes import CPU_CORRECTIONS, registry

from ...support import assert_same, needs, needs_fake_cuda, on_fake_cuda

CUDA = torch.device("cuda", 0)


def as_cuda_would(qualified, fn, *args, **kwargs):
    assert qualified in CPU_CORRECTIONS
    return round_trip.compute(op_for(qualified, fn), args, kwargs, CUDA)


def strides(result):
    return [t.stride() for t in (result if isinstance(result, tuple) else [result])]


@needs_fake_cuda
@pytest.mark.parametrize(
    "name, shape, kwargs",
    [
        ("linalg_svd", (2, 4, 3), {}),
        ("svd", (2, 4, 3), {}),
        ("fft_rfftn", (3, 4, 5, 6), {"dim": (0, 1, 2)}),
        ("fft_rfft2", (3, 4, 5), {}),
    ],
)
def test_a_result_has_the_layout_that_cuda_gives(name, shape, kwargs):
    fn = getattr(torch._C._linalg, name, None) or getattr(torch._C._fft, name, None) or torch.svd
    x = torch.rand(shape)
    result = as_cuda_would("aten::" + name, fn, x, **kwargs)
    assert_same(result, fn(x, **kwargs), 0)
    assert strides(result) == strides(on_fake_cuda(fn, x, **kwargs))


@needs_fake_cuda
def test_an_empty_out_takes_the_layout_and_one_that_fits_keeps_its_own():
    x = torch.rand(4, 4)
    empty, fits = [torch.empty(0) for _ in range(3)], list(torch.linalg.svd(x))
    for out, expected in ((empty, (4, 1)), (fits, fits[2].stride())):
        as_cuda_would("aten::linalg_svd", torch.linalg.svd, x, out=tuple(out))
        assert out[2].stride() == expected and torch.allclose(
            out[0] * out[1] @ out[2], x, atol=1e-5
        )


@needs_fake_cuda
def test_attention_can_be_viewed_as_after_a_fused_kernel():
    q, attend = torch.rand(2, 3, 5, 8), F.scaled_dot_product_attention
    result = as_cuda_would("aten::scaled_dot_product_attention", attend, q, q, q)
    assert_same(result.transpose(1, 2).view(2, 5, 24), attend(q, q, q).transpose(1, 2).flatten(2))


def test_batch_norm_in_evaluation_returns_its_statistics():
    x, mean, variance = torch.rand(2, 3), torch.rand(3), torch.rand(3)
    given = (x, None, None, mean, variance, False, 0.1, 1e-3)
    found = as_cuda_would("aten::native_batch_norm", torch.native_batch_norm, *given)
    deviation = (variance + 1e-3).sqrt()
    assert_same(found, [(x - mean) / deviation, mean, 1 / deviation])


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def channels_last(*shape):
    rows = torch.randn(shape[0], *shape[2:], shape[1]) * 0.05 + 0.5
    return rows.permute(0, -1, *range(1, len(shape) - 1)).requires_grad_()


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("name", ["batch_norm", "native_batch_norm"])
@pytest.mark.parametrize(
    "shape",
    [(30000, 8), (30000, 8, 1), (2, 8, 150, 100), (2, 8, 10, 30, 50), (30000, 1), (2, 8, 15000)],
    ids=str,
)
def test_batch_norm_of_many_rows_loses_no_digits(name, shape):
    x, weight, fn = channels_last(*shape), torch.rand(shape[1]), getattr(torch, name)
    rest = (True, 0.1, 1e-5, False) if name == "batch_norm" else (True, 0.1, 1e-5)
    running = [torch.zeros(shape[1]), torch.ones(shape[1])]
    exact_running = [each.double() for each in running]
    found = as_cuda_would("aten::" + name, fn, x, weight, None, *running, *rest)
    exact = fn(x.double(), weight.double(), None, *exact_running, *rest)
    if name == "batch_norm":
        found, exact = [found], [exact]
    assert_same([*found, *running], [each.float() for each in (*exact, *exact_running)], 2e-6)
    assert found[0].squeeze().stride() == exact[0].squeeze().stride()
    given = torch.randn(shape)
    gradients = [
        torch.autograd.grad((out[0] * given.to(out[0])).sum(), x) for out in (found, exact)
    ]
    assert_same(*gradients)


@needs_fake_cuda
@pytest.mark.usefixtures("one_thread")
def test_group_norm_of_a_channels_last_image_matches_cuda_in_digits_and_layout():
    x = channels_last(2, 8, 150, 100)
    found = as_cuda_would("aten::group_norm", torch.group_norm, x, 2)
    assert_same(found, torch.group_norm(x.double(), 2).float(), 2e-6)
    on_cuda = on_fake_cuda(
        lambda x: torch.group_norm(x.to(memory_format=torch.channels_last), 2), x
    )
    assert strides(found) == strides(on_cuda)


@needs_fake_cuda
def test_integer_linspace_steps_in_float32_from_both_ends():
    step = np.float32(-47) / np.float32(49)
    expected = [int(np.float32(4 + float(step) * n)) for n in range(25)]
    expected += [int(np.float32(-43 - float(step) * (49 - n))) for n in range(25, 50)]
    found = as_cuda_would("aten::linspace", torch.linspace, 4, -43, 50, dtype=torch.int64)
    assert found.tolist() == expected


@needs_fake_cuda
def test_log_sigmoid_backward_needs_no_buffer():
    x, backward = torch.randn(5), torch.ops.aten.log_sigmoid_backward
    found = as_cuda_would("aten::log_sigmoid_backward", backward, torch.ones(5), x, torch.empty(0))
    assert_same(found, torch.sigmoid(-x))


@needs("torchvision")
@pytest.mark.parametrize("threshold, kept", [(0.5, [0, 1]), (0.4999, [0]), (0.49999999999, [0, 1])])
def test_nms_drops_only_what_is_over_the_threshold_in_float32(threshold, kept):
    from torchvision.ops import nms

    boxes, scores = torch.tensor([[0.0, 0, 2, 1], [0, 0, 1, 1]]), torch.tensor([0.9, 0.8])
    assert as_cuda_would("torchvision::nms", nms, boxes, scores, threshold).tolist() == kept


@pytest.mark.parametrize("kind", ["cpu_substitute", "cpu_correction", "gpu_substitute"])
def test_an_op_cannot_be_registered_twice(kind, monkeypatch):
    monkeypatch.setattr(registry, f"{kind.upper()}S", {})
    register = getattr(registry, kind)
    register("a::b")(min)
    with pytest.raises(ValueError, match="a::b is registered twice"):
        register("a::b")(max)
