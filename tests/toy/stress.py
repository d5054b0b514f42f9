"""python -m tests.toy.stress SEED ROUNDS FOLDER

Threads open scopes, load and close libraries, and have their launches refused on the toy runtime.
The output says what became of each action.
"""

import _ctypes
import collections
import ctypes
import faulthandler
import json
import os
import random
import shutil
import sys
import threading

import torch
from loguru import logger

import fallbackguard
from fallbackguard import FallbackError, enabled, guard
from fallbackguard._core.state import state
from fallbackguard._launch import driver

from .. import toy
from . import value_after

THREADS = 3


class Scale(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * value_after(ext.prints))


def load_and_launch(path):
    handle = _ctypes.dlopen(path, os.RTLD_NOW)
    try:
        toy.refuse()
        x.neg()  # The library is hooked from here on.
        return value_after(ctypes.CFUNCTYPE(None, ctypes.c_long)(_ctypes.dlsym(handle, "prints")))
    finally:
        _ctypes.dlclose(handle)


def gradient(path):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(Scale.apply(leaf), leaf)[0].item()


def cannot_be_relaunched(launch):
    try:
        value_after(launch)
    except FallbackError as error:
        return 4 if "scale_kernel" in str(error) else str(error)
    return "garbage"


# Each gives 4.
ACTIONS = {
    "healthy op": lambda path: (x * 4).item(),
    "pybind11": lambda path: value_after(ext.exits),
    "without the GIL": lambda path: value_after(ext.without_gil),
    "noexcept": lambda path: value_after(ext.in_noexcept),
    "ctypes": lambda path: value_after(lambda place: plain.prints(ctypes.c_long(place))),
    "guard": lambda path: guard(lambda x: x * value_after(ext.prints))(x).item(),
    "rerun": lambda path: guard(lambda x: x * 4, force=True)(x).item(),
    "backward": gradient,
    "library": load_and_launch,
    "not relaunched, pybind11": lambda path: cannot_be_relaunched(ext.shares),
    "not relaunched, ctypes": lambda path: cannot_be_relaunched(
        lambda p: plain.shares(ctypes.c_long(p))
    ),
}


def act(draw, path):
    name = draw.choice(sorted(ACTIONS))
    with enabled():
        found = ACTIONS[name](path)
    return name if found == 4 else f"WRONG {name}: {found}"


def work(number, outcomes):
    draw = random.Random(seed * THREADS + number)
    path = shutil.copy(toy.library(), os.path.join(folder, f"library{number}.so"))
    for _ in range(rounds):
        try:
            outcomes.append(act(draw, path))
        except Exception as error:
            outcomes.append(f"RAISED {error!r}")


if __name__ == "__main__":
    seed, rounds, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    logger.disable("fallbackguard")
    ext = toy.load(toy.module(), folder)
    plain, x = ctypes.CDLL(ext.__file__), torch.ones(1).to(fallbackguard.testing.device())
    toy.runtime().cuLaunchKernel.argtypes = toy.LAUNCH_ARGUMENTS
    driver._library = toy.runtime
    toy.refuse(), toy.refuse("scale_kernel")

    faulthandler.dump_traceback_later(120 + rounds / 2, exit=True)
    sys.setswitchinterval(1e-4)
    outcomes = []
    others = [threading.Thread(target=work, args=(n, outcomes)) for n in range(1, THREADS)]
    for other in others:
        other.start()
    work(0, outcomes)
    for other in others:
        other.join()
    assert not state.scopes and not state.passes
    print(json.dumps(collections.Counter(outcomes)))
