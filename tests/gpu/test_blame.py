import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled, guard

from ..support import REFUSED, RESIZE, assert_same, fallen, has_modes, image, needs, resize
from .rig import careless, needs_rig, refused_count, refusing

pytestmark = needs_rig
each_mode = pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, getattr(torch, "inference_mode", torch.no_grad)]
)


@needs("torch_cluster", "torch_geometric")
@each_mode
@pytest.mark.parametrize("how", ["guard", "guard on the model", "enabled"])
@pytest.mark.parametrize("ops", [["radius"], ["fps"], ["radius", "fps"]], ids="+".join)
def test_pointnet2(device, ops, how, mode):
    import pointnet2

    model, data = pointnet2.make_model(device), pointnet2.make_clouds(device)
    assert pointnet2.group(data.pos, data.batch, 0.5, 0.2)[1][1].bincount().max() == 64  # The cap.
    guarded = {
        "guard": lambda: pointnet2.make_model(device, guard(pointnet2.group)),
        "guard on the model": lambda: guard(model),
        "enabled": lambda: enabled()(model.__call__),
    }[how]()

    def run(net):
        torch.manual_seed(1)  # For random starts and dropout.
        with mode():
            return [net(data), torch.rand(1, device=device)]

    healthy = run(model)
    with refusing("|".join(op + "_kernel" for op in ops)):
        assert_same(run(guarded), healthy, 0)
        count = refused_count()
        assert_same(run(guarded), healthy, 0)
        assert refused_count() == count
    assert fallen() == set(ops)


@needs("torch_cluster", "torch_geometric")
@pytest.mark.parametrize("kernels", ["radius_kernel", "fps_kernel", "radius_kernel|fps_kernel"])
def test_pointnet2_fails_unguarded(kernels):
    from ..support import python

    # In a process of its own: indexing with fps's garbage can kill the context.
    source = "import pointnet2 as p; p.evaluate(p.make_model('cuda'), [p.make_clouds('cuda')])"
    done = python(
        "-c", "import sys; sys.path.insert(0, 'examples'); " + source, REFUSE_KERNELS=kernels
    )
    assert done.returncode != 0 and (REFUSED in done.stderr or "device-side assert" in done.stderr)


@each_mode
def test_bilinear_falls_back_and_nearest_does_not(device, mode):
    frames = [image(device, 1, 3, size, size) for size in (4, 5, 6)]
    healthy = [(resize(x), resize(x, "nearest")) for x in frames]
    with refusing(RESIZE), mode():
        with pytest.raises(RuntimeError, match=REFUSED):
            resize(frames[0])
        with enabled():
            resize(frames[0])
            count = refused_count()
            assert_same([(resize(x), resize(x, "nearest")) for x in frames], healthy)
            assert refused_count() == count
    assert [(record.op, record.calls) for record in fallbackguard.report()] == [(RESIZE, 4)]


@needs("torchvision")
def test_an_unseen_launch_is_an_error_and_no_decision(device, unhooked):
    import torchvision  # noqa: F401  It brings a second CUDA runtime.

    fill, x = careless("fill_unchecked"), image(device)
    assert fill(x).sum() == 32
    with refusing("careless_fill"):
        with pytest.raises(RuntimeError, match=REFUSED) as caught:
            fill(x) + 1
        assert not isinstance(caught.value, FallbackError)
        for use in (lambda y: y + 1, lambda y: y.add_(1), lambda y: y.cpu(), lambda y: None):
            with pytest.raises(FallbackError, match="garbage"), enabled():
                use(fill(x))
        with enabled():
            assert_same(x + 1, (x.cpu() + 1).to(device))
        assert not fallen()
        assert guard(fill, cpu=lambda like: torch.ones(32))(x).sum() == 32


def test_a_leftover_error_is_not_lost_in_an_op_that_is_refused_too(device, unhooked):
    fill, x = careless("fill_unchecked"), image(device)
    with refusing("careless_fill|" + RESIZE), enabled():
        if not has_modes():  # A static runtime's last error can be read only before a decided op.
            resize(x)
        fill(x)
        with pytest.raises(FallbackError, match="garbage"):
            resize(x)


def test_an_unhooked_extension_that_swallows_the_error_needs_force(device, unhooked):
    fill, x = careless("fill_and_print"), image(device)
    with refusing("careless_fill"), enabled():
        assert fill(x).sum() == 0
        count = refused_count()
        assert guard(fill, cpu=lambda like: torch.ones(32), force=True)(x).sum() == 32
        assert refused_count() == count


def test_a_launch_that_torch_does_not_check_is_blamed_on_its_op(device):
    if not has_modes():
        pytest.skip("a static runtime's last error cannot be read after every op")
    x = torch.randperm(40000).view(8, 5000).float().to(device)
    healthy = x.sort(1)
    with refusing("sort_postprocess"), enabled():
        count = refused_count()
        assert_same([x.sort(1), x.sort(1)], [healthy] * 2, 0)
    assert refused_count() > count and fallen() == {"sort"}


def test_lazy_signs_are_applied_once(device):
    expected = torch.tensor([1 + 2j, 3 - 1j])
    x = expected.to(device)
    expected.conj().imag.mul_(3)
    with refusing("MulFunctor"), enabled():
        x.conj().imag.mul_(3)
    assert x.tolist() == expected.tolist() and fallen() == {"mul_"}
