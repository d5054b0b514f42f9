"""RNG state: restoring it after a failed try, and seeding the CPU from the GPU's generator."""

import hashlib
import struct
from typing import Any, Callable, Optional, Tuple, TypeVar

import torch

from .._compat.devices import was_cuda_started
from .._compat.locks import ProcessLock
from .._core.calls import describe
from .._core.ops import Args, Kwargs, Op

T = TypeVar("T")
Saved = Tuple[Callable[[Any], object], object]  # A setter, and the value to give it.
_HAS_OFFSET = hasattr(torch.Generator, "get_offset")
_cpu_generator_lock = ProcessLock()


def save(op: Op, args: Args, kwargs: Kwargs) -> Optional[Saved]:
    """Return the state of the generator that the call would use, for `restore`."""
    generator: Any = kwargs.get("generator") if kwargs else None
    try:
        if generator is None or not isinstance(generator, torch.Generator):
            if not was_cuda_started():  # Any other device uses the CPU's generator.
                return torch.default_generator.set_state, torch.default_generator.get_state()
            every: Any = torch.cuda.default_generators
            generator = every[0] if len(every) == 1 else every[_gpu_of(op, args, kwargs)]
            if _HAS_OFFSET:  # Every try of a random op pays for this, and the offset reads faster.
                return generator.set_offset, generator.get_offset()
        return generator.set_state, generator.get_state()
    except (AttributeError, RuntimeError):  # Before torch 1.3, or while a graph is captured.
        return None


def _gpu_of(op: Op, args: Args, kwargs: Kwargs) -> int:
    """Return the index of the GPU that the call runs on."""
    if args and type(args[0]) is torch.Tensor and args[0].is_cuda and "device" not in kwargs:
        return args[0].device.index
    target = describe(op, args, kwargs).target
    return target.index if target and target.type == "cuda" else torch.cuda.current_device()


def restore(saved: Optional[Saved]) -> None:
    if saved is not None:
        setter, value = saved
        setter(value)


def _advance(generator: torch.Generator, state: bytes) -> None:
    """Move a CUDA generator on. Its state ends in its Philox offset, which moves in fours."""
    (offset,) = struct.unpack("=Q", state[-8:])
    moved = state[:-8] + struct.pack("=Q", offset + 4)
    generator.set_state(torch.tensor(list(moved), dtype=torch.uint8, device="cpu"))


def with_rng_of(device: torch.device, kwargs: Kwargs, fn: Callable[[], T]) -> T:
    """Call `fn` with the CPU's generator seeded from the device's, and move the device's on.

    Seeding the GPU then repeats the numbers, and the CPU's RNG state is as a healthy run leaves it.
    """
    generator = kwargs.get("generator")
    if generator is None and device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    if generator is None or generator.device.type == "cpu":
        return fn()
    kwargs.pop("generator", None)
    cpu = torch.default_generator
    with _cpu_generator_lock():
        state, own = bytes(generator.get_state().tolist()), cpu.get_state()
        seed = int.from_bytes(hashlib.sha256(state).digest()[:7], "little")

        def call_and_advance() -> T:
            seeded = cpu.get_state()
            result = fn()
            if not torch.equal(seeded, cpu.get_state()):
                _advance(generator, state)
            return result

        try:
            cpu.manual_seed(seed)
            return call_and_advance()
        finally:
            cpu.set_state(own)
