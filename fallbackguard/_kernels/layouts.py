"""Ops whose CPU kernel gives the GPU's values in another layout."""

from typing import Any, Callable, Optional, Sequence, TypeVar

import torch

from .._compat.dispatch import has_modes
from .._cuda.copies import take_layout
from .registry import ADAPTERS

Result = TypeVar("Result")
Run = Callable[..., Result]  # The op's own CPU kernel, as an adapter is given it.


def laid_out(tensor: torch.Tensor, outermost_first: Sequence[int]) -> torch.Tensor:
    back = sorted(range(tensor.dim()), key=list(outermost_first).__getitem__)
    return tensor.permute(*outermost_first).contiguous().permute(*back)


def _by_rows(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.contiguous()


def _by_columns(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.transpose(-1, -2).contiguous().transpose(-1, -2)


def _relay(place: Optional[int], layout: Callable[[torch.Tensor], torch.Tensor]) -> Run:
    """An adapter that gives the result, or one part of it, this layout."""

    def adapter(run: Run, *args: Any, **kwargs: Any) -> Any:
        out = kwargs.get("out")
        given = None if out is None else (out if place is None else out[place]).shape
        result = run(*args, **kwargs)
        part = result if place is None else result[place]
        if part.shape == given or part.dim() < 2:  # An `out=` that fits keeps its own layout.
            return result
        if out is not None:
            adopt(part, layout(part).clone())
            return result
        if place is None:
            return layout(part)
        return type(result)([layout(part) if at == place else one for at, one in enumerate(result)])

    return adapter


def adopt(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return take_layout(out, result).copy_(result)


if has_modes:  # Measured on torch 2. Earlier ones used other CUDA libraries for these.
    ADAPTERS.of("aten::linalg_svd")(_relay(2, _by_rows))
    ADAPTERS.of("aten::svd")(_relay(2, _by_columns))
    ADAPTERS.of("aten::linalg_eig")(_relay(1, _by_rows))
    ADAPTERS.of("aten::unique_dim", "aten::unique_consecutive")(_relay(0, _by_rows))
    ADAPTERS.of("aten::nonzero_static")(_relay(None, _by_columns))


@ADAPTERS.of("aten::max_unpool2d", "aten::max_unpool3d")
def _unpool(run: Run, *args: Any, **kwargs: Any) -> torch.Tensor:
    return run(*args, **kwargs).contiguous()


@ADAPTERS.of("aten::scaled_dot_product_attention")
def _attention(run: Run, query: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Models count on `.transpose(1, 2).view(...)` of what the fused kernels return."""
    result = run(query, *args, **kwargs)
    fused = query.dim() == 4 and query.dtype != torch.float64 and query.size(3) % 4 == 0
    if not fused:
        return result
    mask = args[2] if len(args) > 2 else kwargs.get("attn_mask")
    if query.dtype == torch.float32 or mask is not None:
        return laid_out(result, (0, 2, 1, 3))
    return laid_out(result, sorted(range(4), key=lambda dim: -query.stride()[dim]))
