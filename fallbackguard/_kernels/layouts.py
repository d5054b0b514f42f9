"""Adapters for ops whose CPU kernel gives the GPU's values in another layout."""

from typing import Any, Callable, Optional, Sequence, TypeVar

import torch

from .._compat.dispatch import has_modes
from .._cuda.copies import take_layout
from .registry import cpu_correction

Result = TypeVar("Result")
Run = Callable[..., Result]  # The op's own CPU kernel, as an adapter is given it.


def laid_out(tensor: torch.Tensor, outermost_first: Sequence[int]) -> torch.Tensor:
    """Return the tensor's values in dense memory whose axes have the given order."""
    back = sorted(range(tensor.dim()), key=list(outermost_first).__getitem__)
    return tensor.permute(*outermost_first).contiguous().permute(*back)


def _by_rows(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.contiguous()


def _by_columns(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.transpose(-1, -2).contiguous().transpose(-1, -2)


def _with_layout(
    place: Optional[int], layout: Callable[[torch.Tensor], torch.Tensor]
) -> Callable[..., Any]:
    """Return an adapter that lays out the part of a result at `place`, or for None the whole."""

    def part_of(result: Any) -> Any:
        return result if place is None else result[place]

    def adapter(run: Run[Any], *args: Any, **kwargs: Any) -> Any:
        out = kwargs.get("out")
        shape_before = None if out is None else part_of(out).shape
        result = run(*args, **kwargs)
        part = part_of(result)
        if part.shape == shape_before or part.dim() < 2:  # An `out=` that fits keeps its layout.
            return result
        if out is not None:
            adopt(part, layout(part).clone())
            return result
        if place is None:
            return layout(part)
        parts = list(result)
        parts[place] = layout(part)
        return type(result)(parts)

    return adapter


def adopt(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Give `out` the result's layout and values, and return `out`."""
    return take_layout(out, result).copy_(result)


# The layouts below were measured on torch 2. Earlier versions used other CUDA libraries.
if has_modes:
    cpu_correction("aten::linalg_svd")(_with_layout(2, _by_rows))
    cpu_correction("aten::svd")(_with_layout(2, _by_columns))
    cpu_correction("aten::linalg_eig")(_with_layout(1, _by_rows))
    cpu_correction("aten::unique_dim", "aten::unique_consecutive")(_with_layout(0, _by_rows))
    cpu_correction("aten::nonzero_static")(_with_layout(None, _by_columns))


@cpu_correction("aten::max_unpool2d", "aten::max_unpool3d")
def _unpool(run: Run[torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Make the result contiguous, as CUDA's always is."""
    return run(*args, **kwargs).contiguous()


@cpu_correction("aten::scaled_dot_product_attention")
def _attention(
    run: Run[torch.Tensor], query: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Lay the result out as CUDA's fused kernels do.

    Models count on that layout when they call `.transpose(1, 2).view(...)` on the result.
    """
    result = run(query, *args, **kwargs)
    fused = query.dim() == 4 and query.dtype != torch.float64 and query.size(3) % 4 == 0
    if not fused:
        return result
    mask = args[2] if len(args) > 2 else kwargs.get("attn_mask")
    if query.dtype == torch.float32 or mask is not None:
        return laid_out(result, (0, 2, 1, 3))
    return laid_out(result, sorted(range(4), key=lambda dim: -query.stride()[dim]))
