"""A real call of each kind of op, whose GPU code fails, for the table in `test_ladder`."""

import collections
import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

from fallbackguard import enabled, guard
from fallbackguard.testing import refuse

from ..cuda import toy
from ..support import REFUSED, RESIZE, Lambda, in_a_rerun, resize

GPU, TWIN, CPU = "your `gpu=`", "your `cpu=`", "CPU"
RELAUNCH, STAND_IN, OP_BY_OP = "relaunch", "stand-in", "op by op"

Case = collections.namedtuple(
    "Case",
    [
        "kind",  # Its row in the manual.
        "name",  # The op's, for `force`.
        "call",  # `call(x, **options)`
        "healthy",  # The same function with no failure.
        "failing",  # The block in which it fails.
        "routes",  # Those that can serve it.
        "forced_routes",  # Those that can with no attempt on the GPU.
        "is_part",  # Whether an outer guard's twin outranks it.
    ],
)


def in_a_scope(fn):
    def call(x, **options):
        with enabled(**options):
            return fn(x)

    return call


def guarded(fn, **versions):
    return lambda x, **options: guard(fn, name="mine", **versions, **options)(x)


@contextlib.contextmanager
def refusing_the_toy():
    toy.refuse()
    yield


def times_four(x):
    return x * 4


def gradient_of(fn):
    def gradient(x):
        leaf = x.detach().requires_grad_()
        out = fn(leaf)
        return torch.autograd.grad(out, leaf, out.detach())[0]

    return gradient


def torch_op(toys):
    failing, routes = functools.partial(refuse, RESIZE), {CPU, STAND_IN}
    return Case("torch's op", RESIZE, in_a_scope(resize), resize, failing, routes, routes, True)


@functools.lru_cache(maxsize=None)
def library(launch):
    """Ops in Python whose GPU code is the toy's. `scale` has that code in its backward too."""
    if not hasattr(getattr(torch, "library", None), "custom_op"):
        pytest.skip("this torch cannot define an op in Python")

    def kernel(x):
        return x * (4 if in_a_rerun() else toy.value_after(launch))

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 4)
        backward = staticmethod(lambda ctx, gradient: kernel(gradient))

    made = torch.library.Library("ladder", "DEF")
    for name, fn in {"launch": kernel, "scale": Scale.apply}.items():
        made.define(f"{name}(Tensor x) -> Tensor")
        made.impl(name, fn, "CompositeImplicitAutograd")
    return made


@functools.lru_cache(maxsize=None)
def launcher(plain):
    return plain("prints")


def extension_op(toys):
    library(launcher(toys.plain))
    call, routes = in_a_scope(torch.ops.ladder.launch), {CPU, RELAUNCH}
    kind = "A `torch.ops` extension"
    return Case(kind, "launch", call, times_four, refusing_the_toy, routes, {CPU}, True)


def backward_step(toys):
    library(launcher(toys.plain))
    call, healthy = in_a_scope(gradient_of(torch.ops.ladder.scale)), gradient_of(times_four)
    kind, routes = "An op's whole backward step", {CPU, RELAUNCH}
    return Case(kind, "scale_backward", call, healthy, refusing_the_toy, routes, {CPU}, False)


def binding(toys):
    toys.points()
    index = torch.tensor([[4, 0]] * 2, dtype=torch.int32).to(toys.device)

    def gather(x):
        found = toys.points().gather_points(x[:, :, 0].contiguous(), index)
        return healthy(x) if found is None else found  # The toy's kernel computes nothing.

    def healthy(x):
        return x[:, :, 0, [4, 0]]

    routes = {RELAUNCH, CPU, STAND_IN}
    call, kind = in_a_scope(gather), "A pybind11 function"
    forced = routes - {RELAUNCH}
    return Case(kind, "gather_points", call, healthy, refusing_the_toy, routes, forced, True)


def callable_with_ctypes(toys):
    def fn(x):
        return x * (4 if in_a_rerun() else toy.value_after(toys.plain("prints")))

    kind, routes = "A guarded callable", {RELAUNCH, CPU}
    return Case(kind, "mine", guarded(fn), times_four, refusing_the_toy, routes, {CPU}, False)


def callable_with_versions(toys):
    def fn(x):
        return x * toy.value_after(toys.plain("prints"))

    call, routes = guarded(fn, cpu=times_four, gpu=times_four), {GPU, TWIN}
    kind = "A guarded callable"
    return Case(kind, "mine", call, times_four, refusing_the_toy, routes, routes, False)


def grow(x: torch.Tensor) -> torch.Tensor:
    return F.interpolate(x, size=[7, 9], mode="bilinear", align_corners=False)


def script(toys):
    call, failing = in_a_scope(torch.jit.script(grow)), functools.partial(refuse, RESIZE)
    routes = {OP_BY_OP}
    return Case("Scripted code", "scripted code", call, resize, failing, routes, routes, True)


def out_of_resources(graph, examples):
    def run(*args):
        raise RuntimeError("out of resource: shared memory, Required: 9, Hardware limit: 1.")

    return run


def compiled(toys):
    if not hasattr(getattr(torch, "compiler", None), "set_stance"):
        pytest.skip("this torch cannot switch its compiler off")
    inner = torch.compile(Lambda(times_four), backend=out_of_resources)
    model = torch.nn.Sequential(Lambda(lambda x: inner(x.cpu()).to(x.device)))
    model.inner = torch.nn.Identity()
    model.inner.part = inner

    def call(x, **options):
        return guard(model, **options)(x)

    kind, routes = "A guarded module with compiled parts", {OP_BY_OP}
    name = "compiled Sequential"
    return Case(kind, name, call, times_four, contextlib.ExitStack, routes, routes, True)


def custom_backward(toys):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 4)

        @staticmethod
        def backward(ctx, gradient):
            if not in_a_rerun():
                raise RuntimeError(REFUSED)
            return gradient * 4

    def call(x, **options):
        return gradient_of(guard(Scale.apply, **options))(x)

    kind, healthy = "A custom `Function`'s backward", gradient_of(times_four)
    return Case(kind, "Scale_backward", call, healthy, contextlib.ExitStack, {CPU}, {CPU}, False)


CASES = [
    torch_op,
    extension_op,
    backward_step,
    binding,
    callable_with_ctypes,
    callable_with_versions,
    script,
    compiled,
    custom_backward,
]
