"""Compiled code whose generated kernel is refused runs uncompiled."""

import pytest
import torch
from torch import nn

import fallbackguard
from fallbackguard import FallbackError, guard

from ..support import Lambda, assert_same, needs_torch, open_scopes, out_of_resources

can_switch_compiler = pytest.mark.skipif(
    not hasattr(getattr(torch, "compiler", None), "set_stance"),
    reason="this torch cannot switch its compiler off",
)


def rows():
    return [(record.op, record.route, record.calls) for record in fallbackguard.report()]


def compiled_forms():
    def compiled(target):
        return torch.compile(target, backend=out_of_resources)

    def in_place():
        model = Lambda(torch.sin)
        model.compile(backend=out_of_resources)
        return model

    def calling_a_model():
        model = compiled(Lambda(torch.sin))
        return lambda x: model(x)

    return {
        "module": lambda: compiled(Lambda(torch.sin)),
        "submodule": lambda: nn.Sequential(compiled(Lambda(torch.sin))),
        "compiled in place": in_place,
        "function in a module": lambda: Lambda(compiled(lambda x: x.sin())),
        "function": lambda: compiled(lambda x: x.sin()),
        "function that calls a compiled model": calling_a_model,
    }


@can_switch_compiler
@pytest.mark.parametrize("form", compiled_forms())
def test_compiled_code_that_is_out_of_resources_runs_uncompiled(form):
    x, model = torch.rand(3), compiled_forms()[form]()
    guarded = guard(model)
    assert_same([guarded(x), guarded(x)], [x.sin()] * 2)
    assert [row[1:] for row in rows()] == [("gpu", 2)]
    with pytest.raises(RuntimeError, match="out of resource"):  # The compiler is on again.
        model(x)


@can_switch_compiler
def test_a_compiled_module_that_has_changed_its_buffers_needs_force():
    def build():
        part = torch.compile(Lambda(torch.sin), backend=out_of_resources)
        return nn.Sequential(nn.BatchNorm1d(3), part)

    x, model = torch.rand(4, 3), build()
    with pytest.raises(FallbackError, match=r"force=\['compiled Sequential'\]"):
        guard(build())(x)
    assert_same(guard(model, force=["compiled Sequential"])(x), nn.BatchNorm1d(3)(x).sin())
    assert model[0].num_batches_tracked == 1


@can_switch_compiler
def test_a_compiled_backward_s_cure_names_nothing_of_torch_s_own():
    from torch._dynamo.backends.common import aot_autograd

    backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=out_of_resources)
    x, fn = torch.rand(3, requires_grad=True), torch.compile(lambda x: x.sin(), backend=backend)
    for wrap in (guard, fallbackguard.enabled()):
        with pytest.raises(FallbackError, match="force_eager") as caught, fallbackguard.enabled():
            wrap(fn)(x).sum().backward()
        assert "CompiledFunction" not in str(caught.value)
    with torch.compiler.set_stance("force_eager"), fallbackguard.enabled():
        assert_same(torch.autograd.grad(fn(x).sum(), x), [x.cos()])


def scale(x, by=2):
    return x.sin() * by


class Scale(nn.Module):
    def forward(self, x, by=2):
        return x.sin() * by


def guarded_forms(**options):
    class Holder:
        @guard(**options)
        def method(self, x, by=2):
            return x.sin() * by

    return {
        "function": guard(scale, **options),
        "closure": guard(torch.no_grad()(scale), **options),
        "method": Holder().method,
    }


def compiled_or_called(fn, how, backend="eager"):
    torch._dynamo.reset()
    return torch.compile(fn if how == "compiled" else lambda x: fn(x) + 0, backend=backend)


either_way = pytest.mark.parametrize("how", ["compiled", "called from compiled code"])


@needs_torch(torch, "compile")
@either_way
@pytest.mark.parametrize("form", ["function", "closure", "method"])
def test_a_forced_substitute_serves_in_compiled_code(form, how):
    fn = guarded_forms(gpu=lambda *args: args[-1] * 5, force=True)[form]
    assert compiled_or_called(fn, how)(torch.ones(2)).tolist() == [5, 5]


@can_switch_compiler
@either_way
@pytest.mark.parametrize("form", ["function", "method", "looked up", "class", "module", "layer"])
def test_what_a_guard_wraps_is_compiled_and_runs_in_its_scope(form, how):
    def backend(graph, examples):
        def run(*args):
            if any(word in graph.code for word in ("sin", "linear")):
                scopes.append(open_scopes())
            return graph(*args)

        return run

    holder = type("Holder", (), {"method": guard(lambda self, x: x.sin())})()
    others = {"class": guard(type("Own", (Scale,), {}))(), "module": guard(Scale())}
    others["looked up"] = lambda x: holder.method(x)
    fn, scopes, x = (
        dict(guarded_forms(), layer=guard(nn.Linear(2, 2)), **others)[form],
        [],
        torch.ones(2),
    )
    assert_same(compiled_or_called(fn, how, backend)(x), fn(x))
    assert scopes == [1]


@can_switch_compiler
def test_a_compiled_guard_whose_kernel_is_refused_runs_uncompiled():
    x = torch.rand(3)
    assert_same(compiled_or_called(guard(scale), "compiled", out_of_resources)(x), scale(x))
    assert rows() == [("scale", "gpu", 1)]
