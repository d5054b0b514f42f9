"""Profilers, the compiler and other tools see a guarded program as they see the plain one."""

import cProfile
import pstats
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fallbackguard
from fallbackguard import enabled, guard
from fallbackguard.testing import refuse

from ..support import RESIZE, assert_same, fallen, image, needs, needs_torch, output_of, resize

needs_spare_key = needs_torch(getattr(torch, "compiler", None), "set_stance")


@pytest.fixture(params=["in a scope", "beside a guard"])
def guarding(request):
    model = guard(torch.nn.ReLU())
    model(torch.ones(1))
    if request.param == "in a scope":
        with enabled():
            yield
    else:
        yield


@needs("yaml")
def test_yaml_writes_a_torch_function_by_its_name(guarding):
    import yaml

    assert "python/name:torch._C._nn.softplus" in yaml.dump({"activation": F.softplus})


def test_a_table_of_types_finds_torch_s_functions(guarding):
    table = {types.BuiltinFunctionType: "function", type(str.join): "method"}
    assert [table[type(torch.cat)], table[type(torch.Tensor.add)]] == ["function", "method"]


def test_cprofile_counts_each_op_once(guarding):
    x, profile = torch.ones(2, 2), cProfile.Profile()
    profile.runcall(lambda: [(torch.mm(x, x), x.cumsum(0)) for _ in range(3)])
    calls = {name: row[0] for (_, _, name), row in pstats.Stats(profile).stats.items()}
    # Python 3.6 lists only a bound method, and in a scope a method is bound to our function.
    for op in ("mm", "cumsum") if sys.version_info >= (3, 7) else ("mm",):
        assert [count for name, count in calls.items() if op in name] == [3], calls


@needs_spare_key
def test_torch_s_profiler_has_one_event_for_each_backward_op(device):
    def events():
        x = image(device, grad=True)
        with torch.autograd.profiler.profile(use_kineto=True) as profile:
            resize(x @ x.mT).sum().backward()
        return [event.name() for event in profile.kineto_results.events()]

    plain = events()
    with enabled():
        guarded = events()
    for op in ("aten::bmm", f"aten::{RESIZE}_backward"):
        assert guarded.count(op) == plain.count(op) > 0
    with refuse(f"{RESIZE}_backward"), enabled():
        events()
    assert fallen() == {f"{RESIZE}_backward"}


def compilations(run):
    """In `run(compile)`: torch.compile's graphs, its breaks, and the code of ours that it met."""
    from torch._dynamo.convert_frame import input_codes
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()
    run(lambda fn: torch.compile(fn, backend="eager"))
    files = {code().co_filename for code in input_codes.seen if code()}
    ours = [file for file in files if file.startswith(fallbackguard.__path__[0] + "/")]
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), ours


def whole_step(compile):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    compile(step)(torch.ones(2, 4))


def checkpointed(compile, is_reentrant=False):
    block, x = compile(lambda x: x.sin().exp()), torch.ones(3, requires_grad=True)
    block(x)
    checkpoint(block, x, use_reentrant=is_reentrant).sum().backward()


@needs_spare_key
@pytest.mark.parametrize(
    "run",
    [whole_step, checkpointed, lambda compile: checkpointed(compile, True)],
    ids=["whole step", "checkpoint", "reentrant checkpoint"],
)
def test_the_compiler_does_no_more_work_in_a_scope(run):
    assert compilations(enabled()(run)) == compilations(run)


@needs_spare_key
def test_a_backward_op_is_rescued_after_a_checkpoint_has_recomputed_compiled_code(device):
    block, x = torch.compile(lambda y: y.sin(), backend="eager"), image(device, grad=True)

    def gradient():
        y = checkpoint(block, resize(x).cpu(), use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)

    healthy = gradient()
    with refuse(f"{RESIZE}_backward"), enabled():
        assert_same(gradient(), healthy)


@needs_torch(torch, "compile")
def test_a_kernel_may_be_registered_before_its_op_is_defined():
    source = """
import torch, fallbackguard
library = torch.library.Library("optional", "IMPL")
library.impl("op", lambda x: x, "CPU")
with fallbackguard.enabled():
    print(torch.autograd.grad((x := torch.ones(1, requires_grad=True)) * 3, x)[0].item())
"""
    assert output_of("-c", source) == "3.0\n"


@pytest.mark.parametrize("when", ["atexit.register(step)", "last = Last()"])
@pytest.mark.slow
def test_a_backward_pass_as_the_program_ends(when):
    source = f"""
import atexit, os
class Last:
    def __del__(self):
        self.step()
def step(*_):
    x = torch.ones(1, requires_grad=True)
    (x * 3).backward()
    os.write(1, b"%d" % x.grad.item())
Last.step = step
{when}
import sys, torch, fallbackguard
if sys.argv[1:]:
    fallbackguard.enable()
step()
"""
    assert output_of("-c", source, "guarded") == output_of("-c", source)


class Nested(torch.autograd.Function):
    """Its backward begins another pass, and so on, as many times as `depth` says."""

    @staticmethod
    def forward(ctx, x, depth, apply):
        ctx.more = (depth - 1, apply)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        depth, apply = ctx.more
        if depth:
            with torch.enable_grad():
                apply(gradient.detach().requires_grad_(), depth, apply).backward()
        return gradient, None, None


@pytest.mark.parametrize("how", ["scope", "guard"])
def test_deeply_nested_passes_have_the_stack_that_they_would_have(how):
    apply = guard(Nested.apply) if how == "guard" else Nested.apply
    x, limit = torch.tensor(1.0, requires_grad=True), sys.getrecursionlimit()

    def run():
        sys.setrecursionlimit(1000)
        try:
            apply(x, 100, apply).backward()
            return sys.getrecursionlimit()
        finally:
            sys.setrecursionlimit(limit)

    assert (run if how == "guard" else enabled()(run))() == 1000 and x.grad == 1


def test_a_step_does_no_more_work_for_the_losses_that_a_loop_has_kept(device):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    model = guard(lambda x: Double.apply(x).sum(), exclude=["neg"])
    x, kept, lines = image(device, grad=True), [], []

    def count(frame, event, arg):
        lines[-1] += "fallbackguard" in frame.f_code.co_filename
        return count

    for _ in range(120):
        lines.append(0)
        sys.settrace(count)
        try:
            kept.append(model(x))
            kept[-1].backward()
        finally:
            sys.settrace(None)
    assert 0 < min(lines[-10:]) <= min(lines[20:30])
