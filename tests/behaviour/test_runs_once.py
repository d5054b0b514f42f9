"""A guarded function runs once: the op that fails inside it is rescued where it stands."""

import copy
import io
import itertools
import queue
import random
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard.testing import refuse

from ..support import REFUSED, RESIZE, Lambda, assert_same, fallen, image, resize


class World:
    """The state that a program's function reads and changes, beside its arguments."""

    def __init__(self, device):
        self.count, self.is_first, self.hook_calls = 0, True, 0
        self.frames = queue.Queue()
        for number in range(100):
            self.frames.put(number)
        self.numbers = (number / 8 for number in itertools.count())
        self.file = io.StringIO()
        self.total = torch.zeros(1).to(device)
        self.norm = nn.BatchNorm2d(1).to(device)
        self.norm.register_forward_hook(self.count_hook_call)

    def count_hook_call(self, *_):
        self.hook_calls += 1

    def seen(self):
        counters = (self.count, self.hook_calls, self.frames.qsize(), next(self.numbers))
        draws = (random.random(), torch.rand(1).item())
        return counters, draws, self.file.getvalue()


def count(x, world, box):
    world.count += 1
    return x + world.count


def first_call_flag(x, world, box):
    gain, world.is_first = (2 if world.is_first else 1), False
    return x * gain


def skip_on_error(x, world, box):
    try:
        return refused_op(x, world, box)
    except RuntimeError:
        return x * 0


def refused_op(x, world, box):
    return F.interpolate(x, size=(4, 4), mode="bilinear", align_corners=False)


STEPS = {
    "counter": count,
    "first-call flag": first_call_flag,
    "queue": lambda x, world, box: x + world.frames.get_nowait(),
    "generator": lambda x, world, box: x + next(world.numbers),
    "file": lambda x, world, box: x + world.file.write("row\n"),
    "hook and buffers": lambda x, world, box: world.norm(x),
    "tensor in a closure": lambda x, world, box: x + world.total.add_(1),
    "Python's random numbers": lambda x, world, box: x + random.random(),
    "torch's random numbers": lambda x, world, box: x + torch.rand_like(x),
    "argument in place": lambda x, world, box: x + box["tensor"].mul_(2),
    "argument's list": lambda x, world, box: x + box["list"].pop(),
    "try and except": skip_on_error,
    "refused op": refused_op,
}
step_names = st.lists(st.sampled_from(sorted(STEPS)), max_size=4)


def outcome(names, wrap, device):
    """The results of three calls of a function with these steps, and the state that they leave."""
    random.seed(0), torch.manual_seed(0)
    world, box = World(device), {"tensor": torch.ones(1).to(device), "list": list(range(30))}

    @wrap
    def step(x, box):
        for name in names:
            x = STEPS[name](x, world, box)
        return x

    tensors = [step(image(device, 2, 1, 3, 3), box) for _ in range(3)]
    tensors += [box["tensor"], world.total, *world.norm.buffers()]
    return tensors, (world.seen(), box["list"])


@given(step_names, step_names, st.sampled_from([None, "gpu"]))
def test_a_guard_a_scope_and_the_healthy_run_agree(device, before, after, prefer):
    names = [*before, "refused op", *after]
    healthy_tensors, healthy_state = outcome(names, lambda fn: fn, device)
    for wrap in (guard(prefer=prefer), enabled(prefer=prefer)):
        fallbackguard.reset()
        with refuse(RESIZE) as refused:
            tensors, state = outcome(names, wrap, device)
        assert refused.count and fallen() == {RESIZE}
        assert_same(tensors, healthy_tensors, 1e-3)
        assert state == healthy_state


@pytest.mark.parametrize("prefer", ["cpu", "gpu"])
def test_a_training_step_moves_the_model_and_the_scheduler_once(device, prefer):
    def train(model, wrap):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        @wrap
        def step(x):
            optimizer.zero_grad()
            F.dropout(model(x)).pow(2).mean().backward()
            optimizer.step()
            scheduler.step()

        torch.manual_seed(1)
        step(x), step(x)
        return list(model.state_dict().values())

    layers = [nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1), Lambda(resize), nn.Conv2d(3, 2, 1)]
    model, x = nn.Sequential(*layers).to(device), image(device)
    healthy = train(copy.deepcopy(model), lambda fn: fn)
    with refuse(RESIZE):
        assert_same(train(model, guard(prefer=prefer)), healthy, 1e-4)
    assert [(r.op, r.route, r.calls) for r in fallbackguard.report()] == [(RESIZE, prefer, 2)]


def test_results_stay_where_the_function_puts_them_and_stay_tied_in_the_graph(device):
    def head(x):
        features = resize(x)
        return features, features.pow(2).sum(), torch.tensor(features.shape)

    def run(head):
        x = torch.ones(1, 1, 2, 2).to(device).requires_grad_()
        features, loss, sizes = head(x)
        features.register_hook(lambda gradient: gradient.clamp(max=0.5))
        loss.backward()
        return [x.grad, sizes]

    healthy = run(head)
    with refuse(RESIZE):
        assert_same(run(guard(head)), healthy)


def test_an_op_of_torch_s_that_cannot_be_rescued_does_not_start_the_function_again(device):
    runs = []

    @guard
    def sample(x):
        runs.append(x)
        return torch.cudnn_grid_sampler(x, x.new_zeros(2, 3, 3, 2))  # It has no CPU kernel.

    with refuse("cudnn_grid_sampler"), pytest.raises(FallbackError, match="^cudnn_grid_sampler"):
        sample(image(device))
    assert len(runs) == 1
    assert [each.op for each in fallbackguard.report().failures] == ["cudnn_grid_sampler"]


def test_a_worker_thread_has_the_function_s_options_but_another_guard_does_not(device):
    x, found = image(device), types.SimpleNamespace()

    def work():
        with pytest.raises(FallbackError, match="strict=True") as found.error:
            resize(x)
        found.result = guard(resize)(x)

    @guard(strict=True)
    def start_worker():
        worker = threading.Thread(target=work)
        worker.start()
        worker.join()

    healthy = resize(x)
    with refuse(RESIZE):
        start_worker()
    assert_same(found.result, healthy)


def test_a_guard_s_name_excludes_the_ops_inside_even_if_they_are_decided(device):
    mine, x = guard(resize, name="mine"), image(device)
    with refuse(RESIZE):
        mine(x)
        with enabled(exclude=["mine"]), pytest.raises(RuntimeError, match=REFUSED) as caught:
            mine(x)
    assert not isinstance(caught.value, FallbackError) and not fallbackguard.report().unmatched


def test_the_user_s_substitute_comes_before_a_decision_about_an_op_inside(device):
    x = image(device)
    with refuse(RESIZE):
        guard(resize)(x)
        assert_same(guard(resize, cpu=torch.neg)(x), -x)


class Trainer(nn.Module):
    def training_step(self, x):
        return resize(x)

    def frames(self, x):
        yield resize(x)

    @classmethod
    def prepare(cls, x):
        return resize(x)


@guard
class GuardedTrainer(Trainer):
    def _predict(self, x):
        return resize(x)


def test_a_guarded_class_covers_the_methods_that_a_guarded_instance_does(device):
    x = image(device)
    healthy = resize(x)
    with refuse(RESIZE):
        for model in (guard(Trainer()), GuardedTrainer(), copy.deepcopy(GuardedTrainer())):
            found = [model.training_step(x), *model.frames(x), model.prepare(x)]
            assert_same(found, [healthy] * 3)
        assert_same(GuardedTrainer()._predict(x), healthy)
        with pytest.raises(RuntimeError, match=REFUSED):
            Trainer().training_step(x)


def test_a_traced_model_can_be_guarded_once_the_compiler_is_imported():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2)
    torch.optim.SGD(model.parameters(), lr=0.1)  # On torch 2 this imports the compiler.
    assert_same(guard(torch.jit.trace(model, x))(x), model(x))


def test_a_function_s_options_do_not_reach_a_scope_in_another_thread(device):
    is_inside, may_end = threading.Event(), threading.Event()
    worker = threading.Thread(target=guard(lambda: is_inside.set() or may_end.wait(), strict=True))
    x = image(device)
    worker.start()
    try:
        is_inside.wait()
        with refuse(RESIZE), enabled():
            result = resize(x)
    finally:
        may_end.set()
        worker.join()
    assert_same(result, resize(x))
