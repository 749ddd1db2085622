"""The adapters' optimizer: one-sided Shampoo (arXiv 1802.09568) with momentum, on whitened inputs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longctx.distil.adapters import QKAdapter

_MOMENTUM, _MOMENTS = 0.7, 0.95
_INPUT_DAMPING, _GRADIENT_DAMPING = 0.7, 0.05
"""With less, steps run far along directions that the data hardly fills, and a head's softmax saturates."""
_REFRESH_EVERY = 5


def _inverse_root(moments: Tensor, damping: float) -> Tensor:
    """The inverse square roots of a batch of second moments, each first scaled to a mean of 1 and damped.

    This is the coupled Newton-Schulz iteration. On a GPU, `eigh` takes the matrices one by one and waits for each.
    """
    scale = moments.diagonal(dim1=1, dim2=2).mean(-1)[:, None, None]
    unit = torch.eye(moments.shape[-1], device=moments.device)
    damped = torch.where(scale > 1e-30, moments / scale, unit) + damping * unit
    norm = torch.linalg.matrix_norm(damped, keepdim=True)
    root, inverse = damped / norm, unit.expand_as(damped)
    # A small eigenvalue grows 2.25 times a round until it nears 1, and then its error is squared.
    for _ in range(math.ceil(math.log(len(unit) / damping, 2.25)) + 3):
        factor = torch.baddbmm(unit, inverse, root, beta=1.5, alpha=-0.5)
        root, inverse = root @ factor, factor @ inverse
    return inverse / norm.sqrt()


def input_whitening(moments: Tensor) -> Tensor:
    return _inverse_root(moments, _INPUT_DAMPING)


class Shampoo(torch.optim.Optimizer):
    """A head's step has a root mean square singular value of about `lr`, whatever the size of its gradient.

    Slow rotary pairs are nearly collinear over any distance, so plain gradient steps crawl.
    """

    def __init__(self, adapters: Sequence[QKAdapter], lr: float) -> None:
        super().__init__([adapter.matrices for adapter in adapters], {"lr": lr})
        self._adapters = adapters

    def _direction(self, state: dict[str, Any], gradient: Tensor) -> Tensor:
        if not state:
            zeros = {name: torch.zeros_like(gradient) for name in ("momentum", "moments")}
            state.update(zeros, count=0, size=gradient.new_zeros(len(gradient), 1, 1))
        if state["count"] >= 2:  # a few queries have most of the error, so a gradient is cut to the usual size
            size = (gradient @ state["whitening"]).square().sum((1, 2), keepdim=True)
            gradient = gradient * (state["size"] / (1 - _MOMENTS ** state["count"]) / (size + 1e-30)).sqrt().clamp(
                0.01, 1
            )
        count = state["count"] = state["count"] + 1
        state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        state["moments"].lerp_(gradient.mT @ gradient, 1 - _MOMENTS)
        if count <= _REFRESH_EVERY or count % _REFRESH_EVERY == 0:
            state["whitening"] = _inverse_root(state["moments"], _GRADIENT_DAMPING)
        state["size"].lerp_((gradient @ state["whitening"]).square().sum((1, 2), keepdim=True), 1 - _MOMENTS)
        size = (state["size"] / (1 - _MOMENTS**count) / gradient.shape[1]).sqrt()
        return state["momentum"] @ state["whitening"] / (1 - _MOMENTUM**count) / (size + 1e-20)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for adapter in self._adapters:
            if (gradient := adapter.matrices.grad) is not None:
                direction = self._direction(self.state[adapter.matrices], adapter.whitening @ gradient)
                adapter.matrices.sub_(adapter.whitening @ direction, alpha=self.param_groups[0]["lr"])
