"""What several test files share."""

import importlib.util
import os
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
import torch.nn.functional as F

import fallbackguard

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
REFUSED = "too many resources requested for launch"
RESIZE = "upsample_bilinear2d"
_LIBRARIES = []
HAS_SECOND_DEVICE = torch.cuda.is_available() or hasattr(
    getattr(getattr(torch, "library", None), "Library", None), "fallback"
)

needs_second_device = pytest.mark.skipif(
    not HAS_SECOND_DEVICE, reason="this torch cannot simulate a second device"
)


needs_fake_cuda = pytest.mark.skipif(
    not (HAS_SECOND_DEVICE and torch.version.cuda and hasattr(torch, "get_autocast_dtype")),
    reason="needs a recent CUDA build of torch, though no GPU",
)


def on_fake_cuda(fn, *tensors, **kwargs):
    """What torch says that the call would give on a GPU, without its values."""
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        fakes = [torch.empty(t.shape, dtype=t.dtype, device="cuda") for t in tensors]
        return fn(*fakes, **kwargs)


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason="needs " + ", ".join(missing))


def needs_torch(owner, feature):
    return pytest.mark.skipif(not hasattr(owner, feature), reason="this torch has no " + feature)


def use_old_torch_path():
    from fallbackguard._compat import dispatch
    from fallbackguard._core import last_error

    dispatch.has_modes = False
    last_error.torch_runtime = lambda: None


def has_modes():
    from fallbackguard._compat import dispatch

    return dispatch.has_modes


def open_scopes():
    from fallbackguard._core.state import state

    return len(state.scopes)


def graph_size(outputs):
    from fallbackguard._compat.autograd import nodes_under

    return len(list(nodes_under([each.grad_fn for each in outputs])))


def in_a_rerun():
    """Whether the CPU route is running. Where the CPU plays the GPU, nothing else tells."""
    from fallbackguard._core.thread import thread

    return thread.rerun is not None


def refused_kernel():
    """Fail as a kernel that is no op's does: everywhere but in a rerun on the CPU."""
    if not in_a_rerun():
        raise RuntimeError(f"CUDA error: {REFUSED}")


def out_of_resources(graph, examples):
    """A backend for torch.compile whose kernel needs more than the GPU has."""

    def run(*args):
        raise RuntimeError("out of resource: shared memory, Required: 9, Hardware limit: 1.")

    return run


def new_op(namespace, schema, fn):
    """An op for every device. It stays, since torch.compile trips over one that has gone."""
    library, name = torch.library.Library(namespace, "FRAGMENT"), schema.partition("(")[0]
    _LIBRARIES.append(library)
    library.define(schema)
    library.impl(name, fn, "CompositeImplicitAutograd")
    return getattr(getattr(torch.ops, namespace), name)


def resize(x, mode="bilinear"):
    return F.interpolate(
        x, size=(7, 9), mode=mode, align_corners=False if mode == "bilinear" else None
    )


class Lambda(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def image(device, *shape, **options):
    return (
        torch.rand(*(shape or (2, 3, 4, 5))).to(device).requires_grad_(options.get("grad", False))
    )


def fallen():
    return {record.op for record in fallbackguard.report()}


def assert_same(actual, expected, tolerance=1e-5):
    if isinstance(expected, (tuple, list)):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_same(*pair, tolerance=tolerance)
        return
    assert (actual.device, actual.dtype, actual.shape) == (
        expected.device,
        expected.dtype,
        expected.shape,
    )
    actual, expected = (tensor.detach().cpu() for tensor in (actual, expected))
    if expected.is_floating_point():
        gap = (actual.double() - expected.double()).abs()
        assert (gap <= tolerance * (1 + expected.double().abs())).all(), gap.max()
    else:
        assert torch.equal(actual, expected)


def write(path, source):
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return str(path)


def environment(**variables):
    paths = [ROOT] + os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, paths)), **variables)


def python(*arguments, cwd=None, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=environment(**variables),
        cwd=cwd and str(cwd),
        timeout=600,
    )


def output_of(*arguments, **options):
    done = python(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def errors_beside(work, bystander):
    """What `bystander` raises, called again and again on another thread while `work` runs."""
    errors, done = [], threading.Event()

    def repeat():
        while not done.is_set():
            try:
                bystander()
            except Exception as error:
                errors.append(error)

    interval, other = sys.getswitchinterval(), threading.Thread(target=repeat)
    sys.setswitchinterval(1e-5)
    other.start()
    try:
        work()
    finally:
        done.set()
        other.join()
        sys.setswitchinterval(interval)
    return errors
