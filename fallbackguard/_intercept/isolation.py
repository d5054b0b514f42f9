"""Making one op's backward a step that can fail, and be rescued, by itself.

The op runs as usual, on aliases of its inputs. Its piece of the graph is then hidden behind a node
of ours, which runs that piece in a backward pass of its own. If a launch is refused there, the
node recomputes the op on the CPU and differentiates that. No gradient has been accumulated by
then, so none is counted twice.

This serves old torch, which has no dispatch modes, extensions that do not check their backward
launches, and guards, whose backward pass may run outside any scope.
"""

import re
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import torch

from .. import _compat
from .._model import containers as _containers
from .._model.errors import FallbackError
from .._model.ops import EXTENSION, TORCH, Args, Kwargs, Op
from .._model.options import Options
from .._rescue import pipeline as _recovery
from .._routes import cpu
from .._state import process as _state
from .._state.process import Guard, during, thread

# torch's ops whose backward kernels are known to be refused. Covering all would be too slow.
_RISKY = re.compile(
    r"_?upsample_|(im2col|col2im|grid_sampler|layer_norm|group_norm)$|conv(_transpose)?[123]d$"
    r"|(adaptive_)?(max|avg)_pool[123]d(_with_indices)?$|max_unpool[23]d$"
)
_is_grad_enabled = torch.is_grad_enabled


def fast_path(op: Op) -> Callable[..., Any]:
    """For one of torch's ops. A risky one comes here while a scope needs it to."""
    if not _RISKY.match(op.name):
        return _recovery.fast_path(op)
    _state.risky.add(op.name)

    def slow_path(op: Op, args: Args, kwargs: Kwargs) -> Any:
        return (run if _state.rerun_backward else _recovery.run)(op, args, kwargs)

    return _recovery.fast_path(op, slow_path)


class _Enter(torch.autograd.Function):
    """Aliases with a node of their own. A view's node would be replaced when its base changes."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> Tuple[torch.Tensor, ...]:
        _leave_missing_gradients(ctx)
        return tuple(tensor.detach() for tensor in inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Tuple[torch.Tensor, ...]:
        return gradients


class _Keep(torch.autograd.Function):
    """A tensor that keeps an object alive. Once saved, it is freed when autograd frees the rest."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, kept: Any) -> torch.Tensor:
        ctx.kept = kept
        return anchor.detach()


_ANCHOR = _compat.functions.empty(0, device="cpu")
_ANCHOR.requires_grad = True


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, box: List[torch.Tensor], *inputs: torch.Tensor) -> Any:
        _leave_missing_gradients(ctx)
        ctx.save_for_backward(box[0])
        return tuple(map(_compat.standalone, box[0].grad_fn.kept.outputs))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return (None, *ctx.saved_tensors[0].grad_fn.kept.backward(gradients))


def _leave_missing_gradients(ctx: Any) -> None:
    if hasattr(ctx, "set_materialize_grads"):
        ctx.set_materialize_grads(False)


def _differentiate(outputs: Sequence[Any], inputs: Sequence[Any], gradients: Sequence[Any]) -> Any:
    pairs = [(out, grad) for out, grad in zip(outputs, gradients) if grad is not None]
    if not pairs:
        return (None,) * len(inputs)
    return torch.autograd.grad(
        [out for out, _ in pairs],
        inputs,
        [grad for _, grad in pairs],
        retain_graph=True,
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )


class _Piece:
    """One call's piece of the graph, and what it takes to build it again on the CPU."""

    def __init__(self, op: Op, args: Args, kwargs: Kwargs, inputs: Any, result: Any) -> None:
        self.op, self.args, self.kwargs, self.inputs = op, args, kwargs, inputs
        every = _containers.tensors(result)
        self.places = [index for index, tensor in enumerate(every) if tensor.requires_grad]
        self.outputs = [every[index] for index in self.places]
        self.scoped, self.guard = _state.scoped, thread.guard
        self.versions = self._versions()
        self.handed_out: List[Tuple[torch.Tensor, int]] = []

    def _versions(self) -> List[Optional[int]]:
        values = (*self.args, *self.kwargs.values())
        return [_compat.version(value) for value in values if isinstance(value, torch.Tensor)]

    def backward(self, gradients: Sequence[Any]) -> Any:
        for output, (alias, version) in zip(self.outputs, self.handed_out):
            if alias._version != version:  # Changed in place: let torch object, if it saved it.
                output.detach().as_strided((0,), (1,)).zero_()
        forward = self.op
        namespace, _, rest = forward.qualified.partition("::")
        name, at, where = rest.partition("@")
        op = Op(f"{namespace}::{name}_backward{at}{where}", self._on_device, EXTENSION)
        op.name, op.cpu, op.is_backward = f"{forward.name}_backward", self._on_cpu, True
        op.around_rerun, op.random = forward.around_rerun, False
        # The forward pass's options hold, though its scope may have closed.
        options = self.scoped or Options()
        with during(guard=Guard(op, options.under(self.guard.options) if self.guard else options)):
            kwargs = dict(self.kwargs, _inputs=self.inputs, _gradients=gradients)
            return _recovery.run(op, self.args, kwargs)

    def _on_device(self, *args: Any, _inputs: Any, _gradients: Any, **kwargs: Any) -> Any:
        return _differentiate(self.outputs, self.inputs, _gradients)

    def _on_cpu(self, *args: Any, _inputs: Any, _gradients: Any, **kwargs: Any) -> Any:
        cure = f"force=[{self.op.name!r}] runs both passes on the CPU"
        if self._versions() != self.versions:
            raise FallbackError(f"its input was changed after the forward pass; {cure}")
        # Copies, so that running statistics are not updated a second time.
        fresh: Dict[int, Any] = {id(t): t.clone() for t in _containers.tensors((args, kwargs))}
        inputs = [fresh[id(tensor)].requires_grad_() for tensor in _inputs]
        args, kwargs = _containers.replaced((args, kwargs), fresh)
        draws = torch.get_rng_state()
        with torch.enable_grad():
            result = cpu.compute(self.op, args, kwargs, lambda: True)
        if not torch.equal(draws, torch.get_rng_state()):
            raise FallbackError(f"it draws random numbers, so it cannot be recomputed; {cure}")
        every = _containers.tensors(result)
        outputs = [every[index] for index in self.places]
        if not all(output.requires_grad for output in outputs):
            raise FallbackError("its CPU version is not differentiable")
        gradients = [g if g is None else g.to(out.dtype) for g, out in zip(_gradients, outputs)]
        return _differentiate(outputs, inputs, gradients)


def _depends_only_on(outputs: Sequence[torch.Tensor], entry: Any) -> bool:
    """False if the call used a tensor that needs a gradient and was not an argument."""
    stack, seen = [tensor.grad_fn for tensor in outputs], set()
    if None in stack:
        return False
    while stack:
        node = stack.pop()
        if node is None or node is entry or node in seen:
            continue
        # A checkpoint hides what it depends on, and refuses to run under `autograd.grad`.
        if hasattr(node, "variable") or "Checkpoint" in type(node).__name__:
            return False
        seen.add(node)
        stack.extend(earlier for earlier, _ in node.next_functions)
    return True


def _wanted(op: Op, inputs: List[torch.Tensor], kwargs: Kwargs) -> bool:
    if op.name.endswith("_") or kwargs.get("inplace") or "out" in kwargs:
        return False
    if not _recovery.is_guarded(op) or not _compat.is_accelerator(inputs[0].device):
        return False
    special = (
        _compat.is_tracing,
        _compat.is_symbolic,
        _compat.is_transformed,
        _compat.saves_through_hooks,
    )
    if any(check() for check in special):
        return False
    return all(map(_compat.is_plain_memory, inputs))


def run(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if _is_grad_enabled():
        for value in (*args, *kwargs.values()) if kwargs else args:
            if (
                type(value) is torch.Tensor or _compat.is_ordinary_tensor(value)
            ) and value.requires_grad:
                return _run_hidden(op, args, kwargs)
    return _recovery.run(op, args, kwargs)


def _run_hidden(op: Op, args: Args, kwargs: Kwargs) -> Any:
    needy = {
        id(v): v
        for v in (*args, *kwargs.values())
        if _compat.is_ordinary_tensor(v) and v.requires_grad
    }
    if not _wanted(op, list(needy.values()), kwargs):
        return _recovery.run(op, args, kwargs)

    inputs = list(needy.values())
    aliases = _Enter.apply(*inputs)
    entry, alias_of = aliases[0].grad_fn, dict(zip(needy, aliases))
    args = tuple(alias_of.get(id(value), value) for value in args)
    kwargs = {name: alias_of.get(id(value), value) for name, value in kwargs.items()}
    result = _recovery.run(op, args, kwargs)

    piece = _Piece(op, args, kwargs, aliases, result)
    replacements = {id(alias): tensor for alias, tensor in zip(aliases, inputs)}
    written = [
        (tensor, alias) for tensor, alias in zip(inputs, aliases) if alias.grad_fn is not entry
    ]
    for tensor, alias in written:
        tensor.copy_(alias)  # The values are there already. This brings their history along.
    if piece.outputs and not written and _can_hide(piece, entry):
        outer = _Leave.apply([_Keep.apply(_ANCHOR, piece)], *inputs)
        piece.handed_out = [(tensor.detach(), tensor._version) for tensor in outer]
        replacements.update(zip(map(id, piece.outputs), outer))
    if not any(id(tensor) in replacements for tensor in _containers.tensors(result)):
        return result
    return _containers.replaced(result, replacements)


def _can_hide(piece: _Piece, entry: Any) -> bool:
    outputs = piece.outputs
    if not all(_compat.is_plain_memory(t) and not _compat.is_subclass(t) for t in outputs):
        return False
    if piece.op.kind == TORCH:
        return not any(map(_compat.is_subclass, _containers.tensors((piece.args, piece.kwargs))))
    # Outputs that are views of an input, or of each other, must stay so for autograd.
    storages = [_compat.storage_key(tensor) for tensor in outputs]
    shared = set(storages).intersection(map(_compat.storage_key, piece.inputs))
    return len(set(storages)) == len(storages) and not shared and _depends_only_on(outputs, entry)
