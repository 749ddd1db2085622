"""Greedy decoding."""

from dataclasses import replace

import torch
from torch import Tensor

from longctx.batch import Batch
from longctx.model.cache import KeyValues
from longctx.model.language import LanguageModel
from longctx.model.stack import Stack


class Decoder:
    """Decodes for a model whose weights and factors do not change meanwhile.

    Trials in filler text are the same up to their needles, so the keys and values of what a prompt
    shares with the one before it are kept.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._prompt = torch.empty(0)
        self._caches: list[KeyValues] = []

    def _feed(self, stack: Stack, ids: Tensor, position: int, replay: bool = False) -> Tensor:
        """Run tokens that start at `position`, and return the last one's hidden state."""
        batch = Batch.of(ids).to(self.model.device)
        batch.positions.add_(position)
        call = replace(self.model.call_for(batch), queries=batch.positions[0] if replay else None)
        last = None if replay else torch.tensor([len(ids) - 1], device=self.model.device)
        return stack.run(stack.embed(batch.ids), batch, call, range(stack.depth), wanted=last, caches=self._caches)

    def _rewind(self, stack: Stack, prompt: Tensor, total: int) -> int:
        """Bring the caches to the end of what the prompt shares with the last one, and return that length."""
        common = min(len(prompt) - 1, len(self._prompt)) if self._caches and self._caches[0].capacity == total else 0
        shared = int((prompt[:common] == self._prompt[:common]).cumprod(0).sum())
        self._prompt = prompt
        if not shared:
            self._caches = [KeyValues(total, window) for window in stack.windows]
        for cache in self._caches:
            cache.rewind(shared)
        # A sliding layer keeps only its last tokens, so it is filled again from as far back as those can see.
        reach = sum(cache.window or 0 for cache in self._caches)
        for start in range(max(0, shared - reach), shared, stack.settings.prefill_chunk):
            self._feed(stack, prompt[start : min(shared, start + stack.settings.prefill_chunk)], start, replay=True)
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
            position, tokens = self._rewind(stack, prompt, total), list[int]()
            ids = prompt[position:]
            while len(tokens) < count:
                hidden = self._feed(stack, ids, position)
                position += len(ids)
                ids = model.model.get_output_embeddings()(stack.normalize(hidden)).argmax(-1)[0].cpu()
                if int(ids) == stop:
                    break
                tokens.append(int(ids))
        return tokens
