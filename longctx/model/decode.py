"""Greedy decoding."""

import torch
from torch import Tensor

from longctx.batch import Batch
from longctx.model.cache import KeyValues
from longctx.model.language import LanguageModel


class Decoder:
    """Decodes for a model whose weights and factors do not change meanwhile.

    Trials in filler text are the same up to their needles, so the keys and values of what a prompt
    shares with the one before it are kept.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._prompt = torch.empty(0)
        self._caches: list[KeyValues] = []

    def _rewind(self, prompt: Tensor, total: int, windows: list[int | None]) -> int:
        """Keep the caches for the shared start of the prompt, and return its length."""
        shared = 0
        # A sliding layer's cache holds only its last tokens, so it cannot go back.
        if self._caches and self._caches[0].capacity == total and all((window or total) >= total for window in windows):
            common = min(len(prompt) - 1, len(self._prompt))
            shared = int((prompt[:common] == self._prompt[:common]).cumprod(0).sum())
        if not shared:
            self._caches = [KeyValues(total, window) for window in windows]
        for cache in self._caches:
            cache.length = shared
        self._prompt = prompt
        return shared

    @torch.no_grad()
    def __call__(self, prompt: Tensor, count: int, stop: int | None = None) -> list[int]:
        """Up to `count` tokens after a one-dimensional prompt, ending before any `stop`."""
        model, stack, total = self.model, self.model.stack, len(prompt) + count
        with model.running(total):
            if stack is None:
                ids = prompt[None].to(model.device)
                options = {"max_new_tokens": count, "do_sample": False, "repetition_penalty": 1.0, "eos_token_id": stop}
                generated = model.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
                return [token for token in generated[0, len(prompt) :].tolist() if token != stop]
            position, tokens = self._rewind(prompt, total, stack.windows), list[int]()
            ids = prompt[position:]
            while len(tokens) < count:
                batch = Batch.of(ids).to(model.device)
                batch.positions.add_(position)
                last, layers = torch.tensor([len(ids) - 1], device=model.device), range(stack.depth)
                hidden = stack.run(
                    stack.embed(batch.ids), batch, model.call_for(batch), layers, wanted=last, caches=self._caches
                )
                position += len(ids)
                ids = model.model.get_output_embeddings()(stack.normalize(hidden)).argmax(-1)[0].cpu()
                if int(ids) == stop:
                    break
                tokens.append(int(ids))
        return tokens
