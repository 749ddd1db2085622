"""fp32 products with a frozen matrix, through oneDNN on a CPU where that is faster than torch's default, MKL."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx.kernels import targets

_FEWEST_ROWS = 32
_FEWEST_WEIGHTS = 2**16
"""Below either, oneDNN's cost for each call outweighs its speed."""


@functools.cache
def prefers_onednn() -> bool:
    """MKL does not use AVX-512 on AMD's CPUs. On AVX2 it is as fast as oneDNN, or faster."""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and targets.is_amd() and torch.backends.mkldnn.is_available()


def _takes(x: Tensor, *frozen: Tensor) -> bool:
    """`frozen` is the matrix, and any bias."""
    return (
        prefers_onednn()
        and all(each.is_cpu and each.dtype == torch.float32 for each in (x, *frozen))
        and x.shape[:-1].numel() >= _FEWEST_ROWS
        and frozen[0].numel() >= _FEWEST_WEIGHTS
        and not torch.is_autocast_enabled("cpu")
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in frozen))
    )


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        output = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return output.detach()  # it is a view, which autograd would let nothing change in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        return linear(upstream, ctx.saved_tensors[0].T), None, None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if _takes(x, weight, *([] if bias is None else [bias])):
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def reroute_linear_layers(model: nn.Module) -> None:
    """Send its plain linear layers through `linear`, on a CPU where that is faster."""
    if prefers_onednn():
        for layer in model.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]
