"""Greedy decoding."""

from collections.abc import Collection
from dataclasses import replace

import torch
import torch.nn.functional as F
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

    def _feed(self, stack: Stack, ids: Tensor, position: int, replay: bool = False, keep: int = 1) -> Tensor:
        """Run tokens that start at `position`, and return the hidden states of the last `keep`."""
        batch = Batch.of(ids).to(self.model.device)
        batch.positions.add_(position)
        args = replace(self.model.attention_args(batch), queries=batch.positions[0] if replay else None)
        last = None if replay else torch.arange(len(ids) - keep, len(ids), device=self.model.device)
        return stack.run(stack.embed(batch.ids), batch, args, range(stack.depth), wanted=last, caches=self._caches)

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
    def read(self, document: Tensor, tail: int, total: int) -> Tensor:
        """The losses of the last `tail` tokens. A prompt that goes on from here with this `total` reuses the work."""
        model, stack = self.model, self.model.stack
        if stack is None:
            batch = Batch.of(document)
            batch.weights[:, :-tail] = 0
            return model(batch).nll[0, -tail:].cpu()
        self._prompt, self._caches = document, [KeyValues(total, window) for window in stack.windows]
        with model.running(total):
            features = stack.normalize(self._feed(stack, document, 0, keep=tail + 1))[0, :-1]
            return F.cross_entropy(model.head(features), document[-tail:].to(model.device), reduction="none").cpu()

    @torch.no_grad()
    def __call__(
        self, prompt: Tensor, count: int, stop: int | Collection[int] | None = None, total: int | None = None
    ) -> list[int]:
        """Up to `count` tokens after a one-dimensional prompt, ending before any `stop`.

        Only prompts with the same `total` of room share their keys and values.
        """
        model, stack = self.model, self.model.stack
        total = total or len(prompt) + count
        stops = [] if stop is None else [stop] if isinstance(stop, int) else sorted(stop)
        with model.running(total):
            if stack is None:
                ids = prompt[None].to(model.device)
                options = {
                    "max_new_tokens": count,
                    "do_sample": False,
                    "repetition_penalty": 1.0,
                    "pad_token_id": stops[0] if stops else 0,
                    "eos_token_id": stops or None,
                }
                generated = model.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
                return [token for token in generated[0, len(prompt) :].tolist() if token not in stops]
            position, tokens = self._rewind(stack, prompt, total), list[int]()
            ids = prompt[position:]
            while len(tokens) < count:
                hidden = self._feed(stack, ids, position)
                position += len(ids)
                ids = model.head(stack.normalize(hidden)).argmax(-1)[0].cpu()
                if int(ids) in stops:
                    break
                tokens.append(int(ids))
        return tokens
