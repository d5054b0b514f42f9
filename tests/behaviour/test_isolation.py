"""An isolated op keeps nothing that autograd would free, and its backward step is still rescued."""

import gc
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from .. import toy
from ..support import (
    assert_same,
    fallen,
    graph_size,
    has_modes,
    image,
    needs,
    needs_torch,
    new_op,
    resize,
)

needs_ops = needs_torch(getattr(torch, "library", None), "custom_op")


def box(x):
    return torch.tensor([[1, 0.5, 0, 3, 4]]).to(x.device)


def vision(name):
    def call(x):
        import torchvision

        return getattr(torchvision.ops, name)(x, box(x), (2, 2))

    return pytest.param(call, name, marks=needs("torchvision"), id=name)


def scatter(name):
    def call(x):
        import torch_scatter

        index = torch.tensor([0, 0, 2, 2] if "csr" not in name else [0, 2, 2, 4]).to(x.device)
        more = {"dim": 1} if "scatter" in name else {}
        found = getattr(torch_scatter, name)(x, index if more else index.expand(2, 4), **more)
        return found[0] if isinstance(found, tuple) else found

    return pytest.param(call, name, marks=needs("torch_scatter"), id=name)


def old(call, name):
    only_old = pytest.mark.skipif(hasattr(torch, "compile"), reason="old torch isolates this op")
    return pytest.param(call, name, marks=only_old, id=name)


SAVE_NO_INPUT = [
    vision("roi_align"),
    vision("ps_roi_align"),
    vision("ps_roi_pool"),
    *map(scatter, ["scatter_max", "scatter_min", "segment_max_coo", "segment_min_csr"]),
    *map(scatter, ["segment_sum_csr", "segment_mean_coo"]),
    old(resize, "upsample_bilinear2d"),
    old(lambda x: F.unfold(x, 2), "im2col"),
    old(lambda x: x.flip(2), "flip"),
]


def memory_of(tensor):
    storage = tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage()
    return StorageWeakRef(storage)


def loss_and_memories(fn, x):
    """A loss through `fn`, which saves neither its input nor its output by itself."""
    given = x * 2 - 1
    result = fn(given)
    weights = torch.arange(float(result.numel())).view(result.shape).to(x.device)
    return (result * weights).sum(), [memory_of(given), memory_of(result)]


def alive(memories):
    gc.collect()
    return [not memory.expired() for memory in memories]


@pytest.mark.parametrize("fn, name", SAVE_NO_INPUT)
def test_an_input_that_autograd_frees_is_freed_and_the_step_is_rescued(device, fn, name):
    x = image(device, 2, 4, 6, 6, grad=True)
    healthy = torch.autograd.grad(loss_and_memories(fn, x)[0], x)
    with refuse(f"{name}_backward"), enabled():
        loss, memories = loss_and_memories(fn, x)
        assert alive(memories) == [False, False]
        assert_same(torch.autograd.grad(loss, x), healthy, 1e-4)
    assert fallen() == {f"{name}_backward"}


@pytest.mark.parametrize("fn", [lambda x: F.layer_norm(x, (5,)), lambda x: F.max_pool2d(x, 2)])
def test_an_output_that_nothing_saves_is_freed_and_a_saved_input_goes_with_the_pass(device, fn):
    with enabled():
        loss, memories = loss_and_memories(fn, image(device, grad=True))
        assert alive(memories) == [True, False]
        loss.backward()
    assert alive(memories) == [False, False]


def unknown_op(name, launch=lambda: 4):
    """`relu`, as an extension's op that saves only a mask. Its backward calls `launch`."""

    class Relu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x > 0)
            return x.relu()

        @staticmethod
        def backward(ctx, gradient):
            scale = 1 if gradient.device.type == "cpu" else launch() / 4
            return (gradient * (ctx.saved_tensors[0] > 0)).cumsum(0) * scale

    return new_op("isolation_tests", f"{name}(Tensor x) -> Tensor", Relu.apply)


@needs_ops
def test_an_unknown_op_s_step_is_rescued_op_by_op_without_its_input(device):
    if not has_modes():
        pytest.skip("old torch keeps that input")
    op, x = unknown_op("plain"), image(device, grad=True)
    healthy = torch.autograd.grad(loss_and_memories(op, x)[0], x)
    with refuse("cumsum"), enabled():
        loss, memories = loss_and_memories(op, x)
        assert alive(memories) == [False, False]
        assert_same(torch.autograd.grad(loss, x), healthy)
    assert fallen() == {"cumsum"}


@needs_ops
@toy.needs_compiler
@pytest.mark.parametrize("case", ["with_ptx", "step_forced", "op_forced", "guarded", "neither"])
def test_an_unknown_op_whose_step_launches_by_itself(device, ext, toy_driver, request, case):
    if case != "with_ptx":
        request.getfixturevalue("no_relaunch")
    op = unknown_op(case, lambda: toy.value_after(ext.prints))
    op, x = guard(op) if case == "guarded" else op, image(device, grad=True)

    def gradient():
        return torch.autograd.grad(loss_and_memories(op, x)[0], x)

    healthy = gradient()
    toy.refuse()
    with enabled(force=["step_forced_backward", "op_forced"]):
        if case == "neither" and has_modes():
            with pytest.raises(FallbackError, match=r"no PTX.*force=\[that op\]"):
                gradient()
            return
        assert_same(gradient(), healthy)
    route = "relaunch" if case == "with_ptx" and has_modes() else "cpu"
    assert [record.route for record in fallbackguard.report()] == [route]


@needs("torchvision")
def test_on_torch_2_an_extension_s_graph_is_left_as_it_is_and_its_backward_op_is_rescued(device):
    from torchvision.ops import roi_align

    if not has_modes():
        pytest.skip("old torch isolates an extension's op")
    x = image(device, grad=True)
    healthy = roi_align(x, box(x), (2, 2))
    with refuse("roi_align_backward"), enabled():
        out = roi_align(x, box(x), (2, 2))
        gradient = torch.autograd.grad(out.sum(), x)
    assert out.grad_fn.name() == healthy.grad_fn.name() and fallen() == {"roi_align_backward"}
    assert_same(gradient, torch.autograd.grad(healthy.sum(), x))


@needs_ops
@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize("name", ["one_input", "two_inputs"])
def test_each_output_of_an_op_may_have_its_own_pass(device, name, is_leaf):
    def fn(a, b):
        return a.exp(), (b if name == "two_inputs" else a).sin()

    op = new_op("isolation_tests", f"{name}_{is_leaf}(Tensor a, Tensor b) -> (Tensor, Tensor)", fn)

    def run():
        leaves = [torch.arange(3.0).to(device).requires_grad_() for _ in range(2)]
        for output in op(*[leaf if is_leaf else leaf + 1 for leaf in leaves]):
            output.sum().backward()
        return [leaf.grad for leaf in leaves if leaf.grad is not None]

    assert_same(enabled()(run)(), run())


@needs("torchvision")
def test_an_entry_for_an_extension_s_whole_step_allows_its_backward_op(device, tmp_path):
    from torchvision.ops import roi_align

    x, path = image(device, grad=True), tmp_path / "d.json"
    for strict in (False, True):
        fallbackguard.reset()
        with refuse("roi_align_backward"), enabled(decisions=path, strict=strict):
            roi_align(x, box(x), (2, 2)).sum().backward()
        assert fallen() == {"roi_align_backward"}
        document = json.loads(path.read_text())
        document["decisions"][0]["op"] = "torchvision::roi_align_backward"  # As 0.3.0 wrote it.
        path.write_text(json.dumps(document))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [lambda: nn.Conv1d(2, 3, 3), lambda: nn.AvgPool1d(2), lambda: nn.InstanceNorm1d(2)]
)
def test_a_module_s_backward_hook_sees_and_changes_the_same_gradients(device, make):
    def run():
        def clip(module, into, out):
            seen.append([None if each is None else each.shape for each in into])
            return tuple(None if each is None else each.clamp(-1, 1) for each in into)

        torch.manual_seed(0)
        layer, x, seen = make().to(device), image(device, 4, 2, 16, grad=True), []
        layer.register_backward_hook(clip)
        return seen, torch.autograd.grad(layer(x).exp().sum() * 5, [x, *layer.parameters()])

    (wanted_shapes, wanted), (shapes, found) = run(), enabled()(run)()
    assert shapes == wanted_shapes
    assert_same(found, wanted)


CHANGES = {
    "in place": lambda x: x.data.clamp_(0.4, 0.6),
    "through a view": lambda x: x.view(-1).data.clamp_(0.4, 0.6),
    "assigned": lambda x: setattr(x, "data", x.data.clamp(0.4, 0.6)),
    "only read": lambda x: x.data.max(),
}
STEPS = {
    "log_softmax": lambda x, weight: F.log_softmax(x, 1),
    "conv2d": lambda x, weight: F.conv2d(x, weight),
    "layer_norm": lambda x, weight: F.layer_norm(x, (5,)),
}


def gradients_after(change, name, device, is_leaf):
    torch.manual_seed(0)
    leaves = [image(device, grad=True), image(device, 2, 3, 1, 1, grad=True)]
    x = leaves[0] if is_leaf else leaves[0] * 1
    loss = STEPS[name](x, leaves[1]).exp().pow(2).sum()
    CHANGES[change](x)
    del x
    return [
        each for each in torch.autograd.grad(loss, leaves, allow_unused=True) if each is not None
    ]


@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_through_data_gives_the_healthy_gradient_or_an_error(
    device, change, name, is_leaf
):
    healthy = gradients_after(change, name, device, is_leaf)
    with enabled():
        assert_same(gradients_after(change, name, device, is_leaf), healthy)
    if has_modes():
        return  # torch 2 recomputes nothing.
    try:
        with refuse(f"{name}_backward"), enabled():
            assert_same(gradients_after(change, name, device, is_leaf), healthy, 1e-4)
    except FallbackError as error:
        assert "changed after" in str(error) and change != "only read"


@pytest.mark.parametrize("is_refused", [False, True])
def test_gradients_of_gradients_pass_through_isolated_ops(device, is_refused):
    def run():
        torch.manual_seed(0)
        x, weight = image(device, 2, 2, 6, grad=True), image(device, 2, grad=True)
        pooled = F.avg_pool1d(F.prelu(x.sin(), weight).tanh(), 2)
        value = F.softmax(pooled, 1).pow(3).sum()
        found = []
        for _ in range(3):
            found += torch.autograd.grad(value, [x, weight], create_graph=True)
            value = value + found[-2].pow(2).sum()
        return found

    healthy = run()
    with enabled(force=["softmax_backward", "avg_pool1d_backward"] if is_refused else []):
        assert_same(run(), healthy, 1e-3)


@pytest.mark.skipif(hasattr(torch, "inference_mode"), reason="this torch stops at the inputs")
def test_a_step_s_own_pass_cannot_walk_into_the_rest_of_the_graph(device, monkeypatch):
    def counting(outputs, *args, **kwargs):
        sizes.append(graph_size(outputs))
        return grad(outputs, *args, **kwargs)

    grad, sizes, h = torch.autograd.grad, [], image(device, 2, 2, 6, grad=True)
    monkeypatch.setattr(torch.autograd, "grad", counting)
    with enabled():
        for _ in range(20):
            h = F.avg_pool1d(F.softmax(h * 2, 1), 1)
        h.sum().backward()
    assert len(sizes) >= 40 and max(sizes) < 10
