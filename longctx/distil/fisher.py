"""How much an error in each head's output costs the model's predictions: the Fisher matrix of that output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longctx.batch import Batch
from longctx.distil.qkv_cache import teacher_pass
from longctx.model.language import LanguageModel

_DAMPING = 0.05
"""This share of the mean is added, for directions that the few rows never filled."""


def _gradients(model: LanguageModel, batch: Batch, generator: torch.Generator) -> tuple[Tensor, ...]:
    """The gradient of the likelihood of tokens that the model draws itself, by each layer's attention output."""
    outputs: list[Tensor] = []  # each [1, tokens, heads, width]
    features = teacher_pass(model, batch, lambda _inputs, _projected, output: outputs.append(output))
    with model.running(batch.length):
        log_p = model.head(features).log_softmax(-1)
    drawn = torch.multinomial(log_p.detach().exp().cpu(), 1, generator=generator)
    return torch.autograd.grad(log_p.gather(1, drawn.to(model.device)).sum(), outputs)


@torch.enable_grad()
def fisher_matrices(model: LanguageModel, rows: Sequence[Batch]) -> list[Tensor]:
    """For each layer, its heads' matrices F. An error e adds about e F e / 2 to the KL divergence."""
    generator, sums = torch.Generator().manual_seed(0), dict[int, Tensor]()
    for batch in rows:
        for layer, gradient in enumerate(_gradients(model, batch, generator)):
            by_head = gradient[0, 1:].transpose(0, 1).float()  # the first token has no choice of key
            sums[layer] = sums.get(layer, 0) + by_head.mT @ by_head
    for total in sums.values():
        diagonal = total.diagonal(dim1=1, dim2=2)
        diagonal += _DAMPING * diagonal.mean(-1, keepdim=True)
    return [total / sum(batch.length - 1 for batch in rows) for total in sums.values()]
