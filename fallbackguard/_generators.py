"""Random generators: undoing a failed attempt's draws, and drawing on the CPU in the GPU's place."""

import contextlib
import hashlib
import struct
import threading
from typing import Any, Iterator, List, Tuple

import torch

from . import _compat
from ._op import Kwargs

Saved = List[Tuple[Any, torch.Tensor]]
_cpu_generator_lock = threading.RLock()


def default(device: torch.device) -> Any:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else None


def save(kwargs: Kwargs) -> Saved:
    """The state of each generator that a launch may draw from."""
    given = kwargs.get("generator")
    if isinstance(given, torch.Generator):
        generator = given
    elif torch.cuda._initialized:
        try:
            generator = torch.cuda.default_generators[torch._C._cuda_getDevice()]
        except (AttributeError, RuntimeError):  # Before torch 1.3, or in a forked worker.
            return []
    else:  # A simulated device draws from the CPU's.
        generator = torch.default_generator
    try:
        return [(generator, generator.get_state())]
    except RuntimeError:  # A CUDA graph is being captured.
        return []


def restore(saved: Saved) -> None:
    for generator, state in saved:
        generator.set_state(state)


def _advance(generator: Any, state: bytes) -> None:
    """A CUDA generator's state ends in its Philox offset, which moves in fours."""
    (offset,) = struct.unpack("=Q", state[-8:])
    moved = state[:-8] + struct.pack("=Q", offset + 4)
    generator.set_state(_compat.functions.tensor(list(moved), dtype=torch.uint8, device="cpu"))


@contextlib.contextmanager
def drawing_for(device: torch.device, kwargs: Kwargs) -> Iterator[None]:
    """Make CPU draws follow from the device generator's state, and move that state on.

    Seeding the GPU then repeats them, and the CPU's own sequence is as a healthy run leaves it.
    """
    given = kwargs.get("generator")
    generator = given if given is not None else default(device)
    if generator is None or generator.device.type == "cpu":
        yield
        return
    kwargs.pop("generator", None)
    cpu = torch.default_generator
    with _cpu_generator_lock:
        state, own = bytes(generator.get_state().tolist()), cpu.get_state()
        cpu.manual_seed(int.from_bytes(hashlib.sha256(state).digest()[:7], "little"))
        seeded = cpu.get_state()
        try:
            yield
            if not _compat.functions.equal(seeded, cpu.get_state()):
                _advance(generator, state)
        finally:
            cpu.set_state(own)
