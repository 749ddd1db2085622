"""How much an error in each head's output costs the model's predictions."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from longctx.model.attention import AttentionInputs
from longctx.train.recording import View

_DAMPING = 0.05
"""A share of the mean, for directions that the few rows never filled."""


def _gradients(view: View, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Of the likelihood of tokens that the model draws itself. Each layer's is [1, tokens, heads, width]."""
    model, stack = view.model, view.model.stack
    assert stack is not None
    outputs: list[Tensor] = []

    def attend(layer: int, seen: AttentionInputs) -> Tensor:
        outputs.append(seen.attended(view.at(layer)[2]))
        return outputs[-1]

    with model.running(view.length):
        hidden = stack.embed(view.row.ids.to(model.device)).requires_grad_()
        for layer in range(stack.depth):
            hidden = view.through(layer, hidden, functools.partial(attend, layer))
        log_p = model.head(stack.normalize(hidden)[0]).log_softmax(-1)
    drawn = torch.multinomial(log_p.detach().exp().cpu(), 1, generator=generator)
    return torch.autograd.grad(log_p.gather(1, drawn.to(model.device)).sum(), outputs)


@torch.enable_grad()
def sensitivities(views: Iterable[View]) -> list[Tensor]:
    """For each layer, its heads' Fisher matrices F. An error e adds about e F e / 2 to the KL divergence."""
    generator, sums, tokens = torch.Generator().manual_seed(0), dict[int, Tensor](), 0
    for view in views:
        for layer, gradient in enumerate(_gradients(view, generator)):
            by_head = gradient[0, 1:].transpose(0, 1).float()  # the first token has no choice of key
            sums[layer] = sums.get(layer, 0) + by_head.mT @ by_head
        tokens += view.length - 1
    for total in sums.values():
        diagonal = total.diagonal(dim1=1, dim2=2)
        diagonal += _DAMPING * diagonal.mean(-1, keepdim=True)
    return [total / tokens for total in sums.values()]
