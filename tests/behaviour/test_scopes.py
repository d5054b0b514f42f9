import asyncio
import copy
import pickle
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import cumsum, nn
from torch.nn.functional import avg_pool2d, interpolate

import fallbackguard
from fallbackguard import FallbackError, enabled
from fallbackguard.testing import refuse

from ..support import REFUSED, RESIZE, assert_same, fallen, image, needs_torch, output_of, resize


def assign(x):
    x = x.clone()
    x[x > 0.5] = 0
    return x


def add_in_place(x):
    x = x.clone()
    x += 1
    return x


SPELLINGS = [
    ("cumsum", lambda x: torch.cumsum(x, 1)),
    ("cumsum", lambda x: x.cumsum(1)),
    ("cumsum", lambda x: torch.Tensor.cumsum(x, dim=1)),
    ("cumsum", lambda x: cumsum(x, 1)),
    ("avg_pool2d", lambda x: avg_pool2d(x, 2)),
    ("avg_pool2d", lambda x: nn.AvgPool2d(2)(x)),
    (RESIZE, lambda x: interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)),
    ("im2col", lambda x: F.unfold(x, 2)),
    ("max_pool2d", lambda x: F.max_pool2d(x, 2)),
    ("einsum", lambda x: torch.einsum("abcd->ad", x)),
    ("mul", lambda x: x * x),
    ("mul", lambda x: 2 * x),
    ("sub", lambda x: 1 - x),
    ("neg", lambda x: -x),
    ("pow", lambda x: x**2),
    ("gt", lambda x: x > 0.5),
    ("matmul", lambda x: x @ x.transpose(2, 3)),
    ("add_", add_in_place),
    ("index", lambda x: x[:, [2, 0]]),
    ("index_put_", assign),
    ("topk", lambda x: x.topk(2)),
    (
        "mish" if hasattr(torch, "mish") else "hardshrink",
        lambda x: getattr(torch.ops.aten, "mish" if hasattr(torch, "mish") else "hardshrink")(x),
    ),
]


@pytest.mark.parametrize(
    "op, call", SPELLINGS, ids=[f"{n}-{s[0]}" for n, s in enumerate(SPELLINGS)]
)
def test_every_spelling_of_an_op_is_guarded(device, op, call):
    x = image(device)
    healthy = call(x)
    with refuse(op) as refused:
        with pytest.raises(RuntimeError, match=REFUSED):
            call(x)
        with enabled():
            assert_same(call(x), healthy)
            count = refused.count
            assert_same(call(x), healthy)
            assert refused.count == count
    assert fallen() == {op}


def test_a_module_imported_inside_the_scope_is_guarded_and_outlives_it(device):
    x, late = image(device), types.ModuleType("late")
    healthy = x.cumsum(1)
    with enabled(force=["cumsum"]):
        exec("from torch import cumsum\nclass Holder:\n    fn = cumsum", vars(late))
        assert_same(late.Holder().fn(x, 1), healthy)
    assert_same(late.cumsum(x, 1), healthy)
    assert fallbackguard.report()[0].calls == 1


def test_a_decision_covers_all_sizes_but_not_other_kernels(device):
    with refuse(RESIZE, "conv2d[dilated]") as refused, enabled():
        resize(image(device))
        count = refused.count
        resize(image(device, 1, 2, 9, 3))
        assert refused.count == count
        resize(image(device), "nearest")
        resize(image(device).double())
        weight = image(device, 1, 3, 2, 2)
        F.conv2d(image(device), weight, dilation=2)
        F.conv2d(image(device), weight)
    found = sorted((r.op, r.dtype, r.calls) for r in fallbackguard.report())
    assert found == [("conv2d", "float32", 1), (RESIZE, "float32", 2), (RESIZE, "float64", 1)]


def test_reset_forgets(device):
    with refuse(RESIZE) as refused, enabled():
        resize(image(device))
        fallbackguard.reset()
        assert not fallen()
        count = refused.count
        resize(image(device))
        assert refused.count > count


def snapshot():
    owners = [torch, F, torch._C._nn, torch._C, torch.Tensor, sys.modules[__name__]]
    return [dict(vars(owner)) for owner in owners]


def test_scopes_nest_and_change_no_name_in_torch(device):
    x, before = image(device), snapshot()
    with refuse("neg"):
        with pytest.raises(KeyError), enabled():
            with enabled():
                assert torch.cumsum is before[0]["cumsum"]
            x.neg()
            raise KeyError
        with pytest.raises(RuntimeError, match=REFUSED):
            x.neg()
    for old, new in zip(before, snapshot()):
        assert set(new) - set(old) <= {"__init_subclass__"}
        assert all(new[name] is old[name] for name in old)


def test_without_guards_nothing_at_all_is_left_patched():
    source = """
import torch, fallbackguard
def state():
    kinds = [torch._C.ScriptFunction, torch._ops._OpNamespace, torch.Tensor]
    kinds += [torch.autograd.Variable, torch.autograd.function.BackwardCFunction]
    kinds += [getattr(torch._ops, name, object) for name in ("OpOverload", "OpOverloadPacket")]
    builtins = [torch.cat, torch.Tensor.add, torch.Tensor.__getitem__, torch._C._nn.softplus]
    return [dict(vars(kind)) for kind in kinds] + list(map(type, builtins))
scope = fallbackguard.enabled()
before = state()
with scope:
    assert state() != before
assert state() == before
model = fallbackguard.guard(torch.nn.Linear(2, 2))
loss = model(torch.ones(2)).sum()
del model
loss.backward()
del loss
assert state() == before
print(torch.cuda._initialized)
"""
    assert output_of("-c", source).strip() == "False"


def test_somebody_else_s_patch_is_left_alone(monkeypatch):
    def theirs(*args):
        pass

    with enabled():
        pass
    monkeypatch.setattr(torch, "cumsum", theirs)
    with enabled():
        assert torch.cumsum is theirs
    assert torch.cumsum is theirs


def test_enable_and_disable(device):
    x = image(device)
    with refuse(RESIZE):
        fallbackguard.enable(exclude=[RESIZE])
        fallbackguard.enable()
        resize(x)
        fallbackguard.disable()
        fallbackguard.disable()
        with pytest.raises(RuntimeError, match=REFUSED):
            resize(x)


def test_sixteen_threads_log_once_and_lose_no_count(device, log):
    x, barrier = image(device), threading.Barrier(16)
    healthy = resize(x)

    def work(_):
        barrier.wait()
        for _ in range(25):
            assert_same(resize(x), healthy)

    with ThreadPoolExecutor(16) as pool, refuse(RESIZE), enabled():
        list(pool.map(work, range(16)))
    assert len(log) == 1 and [record.calls for record in fallbackguard.report()] == [400]


@pytest.mark.parametrize("decorate", [enabled(), fallbackguard.guard], ids=["enabled", "guard"])
def test_generators_and_overlapping_tasks(device, decorate):
    x = image(device)
    healthy = resize(x)

    @decorate
    def frames():
        yield resize(x)
        yield resize(x)

    @decorate
    async def task(delay):
        await asyncio.sleep(delay)
        return resize(x)

    async def both():
        return await asyncio.gather(task(0.01), task(0.05))

    loop = asyncio.new_event_loop()
    with refuse(RESIZE):
        assert_same(list(frames()) + loop.run_until_complete(both()), [healthy] * 4)
        with pytest.raises(RuntimeError, match=REFUSED):
            resize(x)
    loop.close()


def test_an_error_that_belongs_to_no_op_names_the_cure():
    with pytest.raises(FallbackError, match="cpu=substitute") as caught, enabled():
        raise RuntimeError("CUDA error: " + REFUSED)
    assert type(caught.value.__cause__) is RuntimeError


def test_a_healthy_model_gives_the_same_bits(device):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(), nn.MaxPool2d(2)
    )
    x = image(device, 2, 3, 8, 8)

    def step(net):
        torch.manual_seed(1)
        out = net.to(device)(x)
        out.pow(2).sum().backward()
        return [out, net[1].running_var, net[1].weight.grad]

    healthy = step(copy.deepcopy(model))
    with enabled():
        assert_same(step(model), healthy, 0)
    assert not fallen()


def test_tensors_do_not_turn_into_sequences():
    def check():
        class Late(torch.Tensor):
            pass

        late = torch.tensor(3.0).as_subclass(Late) if hasattr(torch.Tensor, "as_subclass") else 3.0
        assert torch.tensor(
            [torch.tensor(1.0), nn.Parameter(torch.tensor(2.0)), late]
        ).tolist() == [1, 2, 3]
        assert torch.arange(4.0).view(2, 2)[[torch.tensor(1), torch.tensor(0)], 0].tolist() == [
            2,
            0,
        ]

    with enabled():
        check()
    check()


@needs_torch(torch.Tensor, "__torch_function__")
def test_a_subclass_s_table_of_functions_still_matches():
    handled = {torch.cumsum: "function", torch.Tensor.cumsum: "method", F.avg_pool2d: "nn"}

    class Tabled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return handled[func]

    x = torch.rand(1, 1, 2, 2).as_subclass(Tabled)
    with enabled():
        assert [torch.cumsum(x, 0), x.cumsum(0), F.avg_pool2d(x, 2)] == ["function", "method", "nn"]


@needs_torch(torch, "set_default_device")
def test_the_default_device_keeps_working():
    with enabled(), torch.device("meta"):
        assert torch.zeros(1).is_meta
    with torch.device("meta"):
        assert torch.zeros(1).is_meta


def test_torch_s_functions_pickle_and_copy_in_a_scope_as_outside():
    functions = [torch.tanh]
    if hasattr(torch, "compile"):  # Before that, torch could not pickle these itself.
        functions += [F.softplus, torch.Tensor.relu]
    outside = pickle.dumps(functions)
    with enabled():
        assert pickle.dumps(functions) == outside
        assert all(a is b for a, b in zip(copy.deepcopy(functions), functions))
