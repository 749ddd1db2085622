"""Many short texts at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from longctx.batch import Batch
from longctx.model.cache import KeyValues
from longctx.model.language import LanguageModel

_TOP = 40
_TEMPERATURE = 0.8


def _choose(logits: Tensor, generator: torch.Generator | None) -> Tensor:
    if generator is None:
        return logits.argmax(-1).cpu()
    values, tokens = (each.cpu() for each in logits.float().topk(min(_TOP, logits.shape[-1])))
    return tokens.gather(1, torch.multinomial((values / _TEMPERATURE).softmax(-1), 1, generator=generator))[:, 0]


@torch.no_grad()
def continue_all(model: LanguageModel, prompts: Sequence[np.ndarray], length: int, seed: int | None = None) -> Tensor:
    """[prompts, length]: each prompt and what follows it, sampled with a `seed` and otherwise greedy.

    The rows advance together, and one that is still inside its prompt is fed that. So nothing is padded or masked.
    """
    stack, generator = model.stack, None if seed is None else torch.Generator().manual_seed(seed)
    ids = torch.full((len(prompts), length), -1)
    for row, prompt in zip(ids, prompts, strict=True):
        row[: len(prompt)] = torch.from_numpy(prompt[:length])
    caches = [KeyValues(length, window) for window in stack.windows] if stack else []
    done = 0
    for position in range(min(map(len, prompts)), length):
        batch = Batch.of(ids[:, done:position]).to(model.device)
        last = torch.tensor([batch.length - 1], device=model.device)
        if stack is None:
            logits = model.logits(batch, last)
        else:
            batch.positions.add_(done)
            done = position
            with model.running(length):
                hidden = stack.run(
                    stack.embed(batch.ids), batch, model.attention_args(batch), range(stack.depth), caches=caches
                )
                logits = model.head(stack.normalize(hidden[:, last]))
        ids[:, position] = torch.where(ids[:, position] < 0, _choose(logits[:, 0], generator), ids[:, position])
    return ids
