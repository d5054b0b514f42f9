"""Random generators: undoing a failed attempt's draws, and drawing on the CPU for the GPU."""

import contextlib
import hashlib
import struct
import threading
from typing import Any, Iterator, Optional, Tuple

import torch

from .. import _compat
from .._model.ops import Kwargs

Saved = Optional[Tuple[Any, Any]]  # A setter, and the value to give it.
_HAS_OFFSET = hasattr(torch.Generator, "get_offset")
_cpu_generator_lock = threading.RLock()


def default(device: torch.device) -> Any:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else None


def save(kwargs: Kwargs) -> Saved:
    """The state of the generator that a launch would draw from."""
    generator = kwargs.get("generator") if kwargs else None
    try:
        if not isinstance(generator, torch.Generator):
            if not torch.cuda._initialized:  # A simulated device draws from the CPU's.
                return torch.default_generator.set_state, torch.default_generator.get_state()
            every = torch.cuda.default_generators
            generator = every[torch._C._cuda_getDevice() if len(every) > 1 else 0]
            if _HAS_OFFSET:  # Every guarded call pays for this, and the offset is quicker to read.
                return generator.set_offset, generator.get_offset()
        return generator.set_state, generator.get_state()
    except (AttributeError, RuntimeError):  # Before torch 1.3, or while a graph is captured.
        return None


def restore(saved: Saved) -> None:
    if saved is not None:
        saved[0](saved[1])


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
