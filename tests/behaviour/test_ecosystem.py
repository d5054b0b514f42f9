"""Living with the rest of torch."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from ..support import RESIZE, Lambda, assert_same, fallen, image, needs, needs_torch, resize


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        x = F.gelu(resize(self.conv(x)))
        return torch.cat([x, x.relu() + 1], 1)[:, 1:] * torch.ones(9)


@guard
def collate(images):
    return resize(torch.stack(images))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(device, method):
    images = [torch.rand(3, 4, 5) for _ in range(4)]
    healthy = [resize(resize(torch.stack(images[at : at + 2])).to(device)) for at in (0, 2)]
    loader = DataLoader(
        images, 2, num_workers=1, collate_fn=collate, multiprocessing_context=method
    )
    with refuse(RESIZE), enabled():
        assert_same([resize(batch.to(device)) for batch in loader], healthy)


@needs_torch(torch, "compile")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiling_inside_the_scope(backend):
    torch._dynamo.reset()
    model, x = Net(), image("cpu")
    healthy = model(x)
    expected = torch.autograd.grad(healthy.sum(), model.conv.weight)
    compiled = torch.compile(
        model, backend=backend, fullgraph=hasattr(torch.compiler, "is_dynamo_compiling")
    )
    for _ in range(2):
        with enabled():
            out = compiled(x)
            assert_same(
                [out, *torch.autograd.grad(out.sum(), model.conv.weight)], [healthy, *expected]
            )
        assert_same(compiled(x), healthy)


@needs_torch(torch, "compile")
def test_a_failure_in_compiled_code_is_rescued_or_a_clear_error(device):
    if device.type != "cuda":
        pytest.skip("torch.compile does not take the simulated device")
    torch._dynamo.reset()
    x, compiled = image(device), torch.compile(resize, backend="eager")
    healthy = compiled(x)
    with refuse(RESIZE), enabled():
        assert_same(compiled(x), healthy)
    assert fallen() == {RESIZE}


@needs_torch(torch, "compile")
def test_guards_can_be_compiled_and_scripted():
    torch._dynamo.reset()
    model, x = Net(), image("cpu")
    assert_same(guard(torch.compile(model, backend="eager"))(x), model(x))
    if hasattr(torch.compiler, "is_dynamo_compiling"):  # An earlier dynamo rejects a guard.
        assert_same(torch.compile(guard(model), backend="eager")(x), model(x))
        assert_same(torch.compile(guard(resize), backend="eager")(x), resize(x))
    if hasattr(torch.jit, "script"):
        assert_same(torch.jit.script(guard(model.conv))(x), model.conv(x))


@needs_torch(torch, "amax")
def test_fx(device):
    from torch.fx import symbolic_trace

    model, x = nn.Sequential(nn.Conv2d(3, 4, 1)).to(device), image(device)

    def fn(x):
        return torch.cumsum(F.gelu(x), 1).relu()

    traced = symbolic_trace(fn)
    if hasattr(torch, "compile"):  # Older fx looks functions up by identity.
        with enabled():
            assert symbolic_trace(fn).code == traced.code
    healthy = fn(model(x))
    with refuse("cumsum"), enabled():
        assert_same(traced(symbolic_trace(model)(x)), healthy)


@needs("onnx")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_inside_the_scope_gives_the_same_graph(dynamo):
    import onnx

    def export():
        if dynamo:
            return torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
        file = io.BytesIO()
        torch.onnx.export(model, (x,), file, dynamo=False)
        return onnx.load_from_string(file.getvalue())

    model, x = Net().eval(), image("cpu")
    with enabled():
        inside = export()
    assert [node.op_type for node in inside.graph.node] == [
        node.op_type for node in export().graph.node
    ]


@needs_torch(torch.jit, "trace")
def test_a_trace_never_records_a_rescue(device):
    with enabled(force=["neg"]), pytest.raises(FallbackError, match="trace"):
        torch.jit.trace(lambda x: x.neg(), image(device))


@needs_torch(torch, "export")
def test_export_keeps_a_dynamic_size():
    if not hasattr(getattr(torch.export, "Dim", None), "AUTO"):
        pytest.skip("this torch cannot find dynamic sizes by itself")
    model = Lambda(lambda x: x.sum() / torch.tensor([x.shape[0]]))
    with enabled():
        shapes = (({0: torch.export.Dim.AUTO},),)
        exported = torch.export.export(model, (torch.ones(4),), dynamic_shapes=shapes).module()
    assert exported(torch.ones(7)).item() == 1


class Quantisable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.weight = nn.Conv2d(3, 1, 1), nn.Parameter(torch.randn(5, 5))

    def forward(self, x):
        y = self.conv(x)
        return torch.cat([torch.add(y, y), torch.relu(F.linear(y, self.weight))])


@needs_torch(torch, "compile")
def test_fx_quantization_gives_the_same_model():
    quantization = pytest.importorskip("torch.ao.quantization.quantize_fx")
    model, x = Quantisable().eval(), image("cpu")

    def quantised():
        mapping = torch.ao.quantization.get_default_qconfig_mapping()
        prepared = quantization.prepare_fx(copy.deepcopy(model), mapping, (x,))
        prepared(x)
        return quantization.convert_fx(prepared)(x)

    assert_same(enabled()(quantised)(), quantised(), 0)


@needs_torch(torch, "compile")
@pytest.mark.parametrize("wrap", [enabled(), guard], ids=["enabled", "guard"])
def test_a_checkpoint_recomputes_what_its_forward_pass_computed(wrap):
    x, targets = image("cpu", 5, 2, 4, grad=True), torch.ones(2, 2, dtype=torch.long)

    def gradient(x):
        def loss(x):
            return F.ctc_loss(x.log_softmax(2), targets, [5, 5], [2, 2])

        return torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x)

    assert_same(wrap(gradient)(x), gradient(x), 0)


@needs("torchvision")
@pytest.mark.parametrize("wrap", [enabled(), guard], ids=["enabled", "guard"])
def test_torchvision_s_nms_is_rescued_however_early_it_was_looked_up(device, wrap):
    import torchvision

    nms = torch.ops.torchvision.nms
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]]).to(device)
    scores = torch.tensor([0.8, 0.9, 0.7]).to(device)
    for fn in (wrap(torchvision.ops.nms), wrap(lambda *args: nms(*args))):
        fallbackguard.reset()
        with refuse("nms") as refused:
            assert [fn(boxes, scores, 0.5).tolist() for _ in range(2)] == [[1, 2]] * 2
        assert fallen() == {"nms"} and refused.count == 1
