"""The output head and the loss, a chunk of tokens at a time, so that no length x vocabulary tensor exists."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longctx.model import narrow

LOGITS_PER_CHUNK = 2**23
_FEWEST_ROWS = 256


@dataclass(frozen=True)
class Smoothing:
    label_smoothing: float = 0.0
    entropy_weight: float = 0.0


@dataclass(frozen=True)
class Targets:
    ids: Tensor
    weights: Tensor
    smoothing: Smoothing
    softcap: float | None = None


def chunk_rows(vocabulary: int) -> int:
    return max(_FEWEST_ROWS, LOGITS_PER_CHUNK // vocabulary)


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return torch.tanh(logits / softcap) * softcap if softcap else logits


def head_logits(head: nn.Linear, scale: float, softcap: float | None, features: Tensor) -> Tensor:
    return capped(head(features * scale).float(), softcap)


def score_logits(logits: Tensor, targets: Targets, rows: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
    """The weighted sum of the objective, each token's plain negative log-likelihood, and whether it ranked first."""
    ids, smoothing = targets.ids[rows], targets.smoothing
    log_p = capped(logits.float(), targets.softcap).log_softmax(-1)
    loss = nll = F.nll_loss(log_p, ids, reduction="none")
    if smoothing.label_smoothing:
        loss = (1 - smoothing.label_smoothing) * nll - smoothing.label_smoothing * log_p.mean(-1)
    if smoothing.entropy_weight:
        loss = loss + smoothing.entropy_weight * (log_p.exp() * log_p).sum(-1)
    return (loss * targets.weights[rows]).sum(), nll.detach(), -nll.detach() >= log_p.detach().amax(-1)


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so the head is never computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, learn: bool) -> Any:
        inputs = (hidden, weight, bias)
        wanted = [learn and x is not None and x.requires_grad for x in inputs]
        ctx.gradients = [
            torch.zeros_like(x, dtype=torch.float32) if w and x is not None else None
            for x, w in zip(inputs, wanted, strict=True)
        ]
        to_hidden, to_weight, to_bias = ctx.gradients
        total = hidden.new_zeros((), dtype=torch.float32)
        nll = hidden.new_empty(len(hidden), dtype=torch.float32)
        correct = hidden.new_empty(len(hidden), dtype=torch.bool)
        size = chunk_rows(len(weight))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = narrow.linear(hidden[rows], weight, bias).requires_grad_(any(wanted))
            with torch.enable_grad():
                loss, nll[rows], correct[rows] = score_logits(logits, targets, rows)
            total += loss
            if not any(wanted):
                continue
            (to_logits,) = torch.autograd.grad(loss, logits)
            if to_hidden is not None:
                to_hidden[rows] = narrow.product(to_logits, weight)
            if to_weight is not None and to_logits.dtype == to_weight.dtype:
                to_weight.addmm_(to_logits.T, hidden[rows].to(to_weight.dtype))
            elif to_weight is not None:  # autocast does not reach in-place operations
                to_weight += to_logits.T @ hidden[rows]
            if to_bias is not None:
                to_bias += to_logits.sum(0)
        ctx.mark_non_differentiable(nll, correct)
        return total, nll, correct

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if g is None else g.mul_(upstream) for g in gradients), None, None


def head_forward(head: nn.Linear, hidden: Tensor, targets: Targets | None = None) -> Any:
    """Installed as the head's own `forward`, so that FSDP gathers its weight once for all chunks."""
    if targets is None:
        return narrow.linear(hidden, head.weight, head.bias)
    hidden = hidden.to(head.weight.dtype) if head.weight.requires_grad else hidden
    return _ChunkedLoss.apply(hidden, head.weight, head.bias, targets, torch.is_grad_enabled())
