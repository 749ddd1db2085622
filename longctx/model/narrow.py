"""Products in fp32 with a frozen matrix that is held in half precision."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from longctx import kernels

_SLICE = 2**20
"""Numbers. Whole wide copies would take more memory than holding the matrices narrow saves."""


def _slices(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each is overwritten by the next."""
    size = max(1, _SLICE // weight.shape[1])
    wide = weight.new_empty(min(size, len(weight)), weight.shape[1], dtype=torch.float32)
    for start in range(0, len(weight), size):
        part = weight[start : start + size]
        yield slice(start, start + size), wide[: len(part)].copy_(part)


def _widens(x: Tensor, weight: Tensor) -> bool:
    return x.dtype == torch.float32 != weight.dtype and not weight.requires_grad


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, without a gradient."""
    if not _widens(x, weight):
        return kernels.linear(x, weight.T)
    total = x.new_zeros(*x.shape[:-1], weight.shape[1])
    for rows, wide in _slices(weight):
        total += kernels.linear(x[..., rows], wide.T)
    return total


class _Widened(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        output = x.new_empty(*x.shape[:-1], len(weight))
        for rows, wide in _slices(weight):
            output[..., rows] = kernels.linear(x, wide)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return product(upstream, ctx.weight), None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _widens(x, weight) and not torch.is_autocast_enabled(x.device.type):
        return _Widened.apply(x, weight, bias)
    return kernels.linear(x.to(weight.dtype), weight, bias if bias is None else bias.to(weight.dtype))
