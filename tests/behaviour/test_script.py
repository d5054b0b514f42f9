import contextlib
import io
from typing import Dict, List, Optional, Tuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from ..support import (
    REFUSED,
    RESIZE,
    Lambda,
    assert_same,
    fallen,
    image,
    needs,
    needs_torch,
    output_of,
    write,
)

pytestmark = needs_torch(torch.jit, "script")


def grow(x: torch.Tensor, size: int = 6) -> torch.Tensor:
    return F.interpolate(x, size=[size, size], mode="bilinear", align_corners=False)


def control_flow(x: torch.Tensor, turns: int = 3, bias: Optional[torch.Tensor] = None):
    kept: List[torch.Tensor] = []
    named: Dict[str, torch.Tensor] = {}
    for turn in range(turns):
        if turn == 1:
            continue
        y = grow(x, 4 + turn)
        y += 1
        kept.append(y if bias is None else y + bias)
    while len(kept) < 4:
        kept = kept + [kept[-1] * 0.5]
    kept[0] = kept[0].neg()
    named["last"] = kept[-1]
    values, places = named["last"].max(1)
    pair: Tuple[torch.Tensor, torch.Tensor] = (values, places)
    return kept, pair


def mutates_first(x: torch.Tensor) -> torch.Tensor:
    x[0].add_(1)
    return grow(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True))

    def forward(self, x):
        return grow(self.layers(x))


def loaded(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    file.seek(0)
    return torch.jit.load(file)


def test_control_flow_and_containers(device):
    x, scripted = image(device), torch.jit.script(control_flow)
    healthy = [control_flow(x), control_flow(x, 4, x.sum())]
    with refuse(RESIZE) as refused:
        with pytest.raises(RuntimeError, match=REFUSED):
            scripted(x)
        with enabled():
            assert_same(scripted(x), healthy[0])
            count = refused.count
            assert_same(scripted(x, bias=x.sum(), turns=4), healthy[1])
            assert refused.count == count
    assert fallen() == {RESIZE}


@pytest.mark.parametrize("how", ["scripted", "traced", "loaded"])
def test_modules(device, how):
    make = {
        "scripted": lambda m, x: torch.jit.script(m),
        "traced": torch.jit.trace,
        "loaded": loaded,
    }[how]
    if device.type == "lazy" and how != "scripted":
        pytest.skip("TorchScript cannot trace or save the simulated device's tensors")
    model, x = Net().eval().to(device), image(device)
    scripted = make(model, x)
    healthy = model(x)
    with refuse(RESIZE), enabled():
        assert_same([scripted(x), scripted(x)], [healthy] * 2)
    assert fallen() == {RESIZE}


@needs("torchvision")
@pytest.mark.parametrize("name", ["resnet18", "shufflenet_v2_x0_5", "squeezenet1_1"])
def test_the_interpreter_agrees_with_torchscript_on_real_models(device, name):
    import torchvision

    scripted = torch.jit.script(getattr(torchvision.models, name)().eval().to(device))
    x = image(device, 1, 3, 40, 40)
    healthy = scripted(x)
    with refuse("max_pool2d"), enabled():
        assert_same(scripted(x), healthy, 1e-4)
    assert fallen() == {"max_pool2d"}


def test_a_guarded_script_function_trains(device):
    x = image(device, grad=True)
    healthy = torch.autograd.grad(grow(x).pow(2).sum(), x)
    with refuse(RESIZE):
        assert_same(torch.autograd.grad(guard(torch.jit.script(grow))(x).pow(2).sum(), x), healthy)


def test_scripting_inside_the_scope():
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.Upsample(None, 2.0, "bilinear", False),
        nn.MaxPool2d(2),
        nn.Softplus(),
    ]
    model, x = (
        nn.Sequential(*layers, nn.Dropout(), nn.Linear(3, 2), nn.Softmax(1)).eval(),
        image("cpu"),
    )
    with enabled():
        scripted, rnn = torch.jit.script(model), torch.jit.script(nn.LSTMCell(5, 2))
        assert_same(scripted(x), model(x))
        assert rnn(x[0, 0])[0].shape == (4, 2)
    assert_same(scripted(x), model(x))
    assert "PythonOp" not in str(scripted.graph)


def test_code_that_changed_its_input_or_buffers_names_the_cure(device):
    for scripted in (torch.jit.script(mutates_first), torch.jit.script(Net().to(device).train())):
        with refuse(RESIZE), enabled(), pytest.raises(FallbackError, match="PYTORCH_JIT=0"):
            scripted(image(device))


def test_a_script_that_changes_its_input_is_rescued_with_the_jit_off(tmp_path):
    path = write(
        tmp_path / "cure.py",
        """
        import torch, fallbackguard
        from tests.support import RESIZE, assert_same, image
        from tests.behaviour.test_script import mutates_first

        x = image(fallbackguard.testing.device())
        healthy = mutates_first(x.clone())
        with fallbackguard.testing.refuse(RESIZE), fallbackguard.enabled():
            assert_same(torch.jit.script(mutates_first)(x), healthy)
        print(*(record.op for record in fallbackguard.report()))
    """,
    )
    assert output_of(path, PYTORCH_JIT="0").strip() == RESIZE


@needs("torchvision")
@pytest.mark.parametrize("way", ["scope", "guard(model)"])
def test_the_backward_of_a_scripted_extension_op_is_rescued_on_every_call(device, way):
    import torchvision

    if not hasattr(torch, "compile"):
        pytest.skip("this torchvision's ops cannot be scripted")
    assert torchvision.ops.roi_pool

    @torch.jit.script
    def pool(x, boxes):
        return torch.ops.torchvision.roi_pool(x * 2, boxes, 1.0, 2, 2)[0]

    x, boxes = image(device, grad=True), torch.tensor([[0.0, 0, 0, 3, 3]]).to(device)
    expected = torch.autograd.grad(pool(x, boxes).sum(), x)
    model = guard(Lambda(pool)) if way == "guard(model)" else pool
    for _ in range(3):
        fallbackguard.reset()
        with refuse("roi_pool_backward"):
            with enabled() if way == "scope" else contextlib.ExitStack():
                assert_same(torch.autograd.grad(model(x, boxes).sum(), x), expected)
        assert fallen() == {"roi_pool_backward"}


def slope(x, gradient):
    return gradient * (x.sigmoid() * 2 + 1) + x.tanh()


@pytest.mark.parametrize("how", ["traced", "scripted"])
def test_a_script_may_first_run_inside_a_backward_pass(how):
    x = torch.ones(4, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    ones = x.detach()
    script = torch.jit.script(slope)
    if how == "traced":
        script = torch.jit.trace(slope, (ones, ones), check_trace=False)

    class Own(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: script(ones, gradient))

    with enabled():
        for _ in range(4):
            assert_same(torch.autograd.grad(Own.apply(x).sum(), x), [slope(ones, ones)])


@pytest.mark.skipif(not hasattr(torch, "compile"), reason="old torch does not ask a function")
def test_a_forced_function_cannot_be_scripted_and_any_other_can():
    with pytest.raises(TypeError, match="force=True"):
        torch.jit.script(guard(slope, gpu=torch.add, force=True))
    x = torch.ones(2)
    assert_same(torch.jit.script(guard(slope))(x, x), slope(x, x))
