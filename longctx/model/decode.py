"""Greedy answers, sampled text and the losses of continuations, each from as few prefills as will do."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.batch import Batch
from longctx.model.branches import Branch, Branches, Prefix, generate, greedy
from longctx.model.cache import KeyValues
from longctx.model.language import LanguageModel
from longctx.model.stack import Stack

Stop = int | Collection[int] | None
_BRANCH_TOKENS = 1024
"""The most that go through a layer together."""
_TOP_K, _TEMPERATURE = 40, 0.8


def _groups(sizes: Sequence[int]) -> Iterator[slice]:
    rows = max(1, _BRANCH_TOKENS // max(sizes, default=1))
    return (slice(start, start + rows) for start in range(0, len(sizes), rows))


def _stop_tokens(stop: Stop) -> list[int]:
    return [] if stop is None else [stop] if isinstance(stop, int) else sorted(stop)


def _stock_answer(model: LanguageModel, prompt: Tensor, count: int, stops: list[int]) -> list[int]:
    ids = prompt[None].to(model.device)
    generated = model.model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        repetition_penalty=1.0,
        pad_token_id=stops[0] if stops else 0,
        eos_token_id=stops or None,
    )
    return [token for token in generated[0, len(prompt) :].tolist() if token not in stops]


def _tail_losses(model: LanguageModel, ids: Tensor, tail: int) -> Tensor:
    batch = Batch.of(ids)
    batch.weights[:, : len(ids) - tail] = 0
    return model(batch).nll[0, len(ids) - tail :].cpu()


class Decoder:
    """Decodes for a model whose weights and factors do not change meanwhile.

    It keeps the keys and values of the start that a document shares with the one before it, if both are given the
    same `total` of positions. A model without a `Stack` has no such cache, and reads every prompt whole.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._cached = torch.empty(0)
        self._caches: list[KeyValues] = []

    def _feed(self, stack: Stack, ids: Tensor, position: int, replay: bool = False, keep: int = 1) -> Tensor:
        """Run tokens that start at `position`, and return the hidden states of the last `keep`."""
        batch = Batch.of(ids).to(self.model.device)
        batch.positions.add_(position)
        args = replace(self.model.attention_args(batch), queries=batch.positions[0] if replay else None)
        last = None if replay else torch.arange(len(ids) - keep, len(ids), device=self.model.device)
        return stack.run(stack.embed(batch.ids), batch, args, range(stack.depth), wanted=last, caches=self._caches)

    def _prefill(self, stack: Stack, document: Tensor, total: int) -> Prefix:
        common = min(len(document), len(self._cached)) if self._caches and self._caches[0].capacity == total else 0
        shared = int((document[:common] == self._cached[:common]).cumprod(0).sum())
        if not shared:
            self._caches = [KeyValues(total, window) for window in stack.windows]
        elif shared < len(self._cached):
            for cache in self._caches:
                cache.rewind(shared)
            # A sliding layer keeps only its last tokens, so it is filled again from as far back as those can see.
            reach, chunk = sum(cache.window or 0 for cache in self._caches), stack.settings.prefill_chunk
            for start in range(max(0, shared - reach), shared, chunk):
                self._feed(stack, document[start : min(shared, start + chunk)], start, replay=True)
        if shared < len(document):
            self._feed(stack, document[shared:], shared)
        self._cached = document
        return Prefix(self._caches, len(document))

    @torch.no_grad()
    def read(self, document: Tensor, tail: int, total: int) -> Tensor:
        """The losses of the document's last `tail` tokens."""
        model, stack = self.model, self.model.stack
        if stack is None:
            return _tail_losses(model, document, tail)
        self._cached, self._caches = document, [KeyValues(total, window) for window in stack.windows]
        with model.running(total):
            features = stack.normalize(self._feed(stack, document, 0, keep=tail + 1))[0, :-1]
            return F.cross_entropy(model.head(features), document[-tail:].to(model.device), reduction="none").cpu()

    @torch.no_grad()
    def losses(self, document: Tensor, branches: Sequence[Branch], total: int) -> list[Tensor]:
        """For each branch after the document, the losses of its tokens but the first."""
        model, found = self.model, []
        if model.stack is None:  # it cannot mask keys, so their tokens are cut out
            for branch in branches:
                kept = torch.ones(len(document), dtype=torch.bool)
                for low, high in branch.masked:
                    kept[low:high] = False
                found.append(_tail_losses(model, torch.cat([document[kept], branch.ids]), len(branch.ids) - 1))
            return found
        with model.running(total):
            prefix = self._prefill(model.stack, document, total)
            for group in _groups([len(branch.ids) for branch in branches]):
                rows = Branches(model, prefix, branches[group])
                for branch, features in zip(branches[group], rows.feed(rows.ids), strict=True):
                    logits = model.head(features[-len(branch.ids) : -1])
                    found.append(F.cross_entropy(logits, branch.ids[1:].to(model.device), reduction="none").cpu())
        return found

    @torch.no_grad()
    def answers(
        self, document: Tensor, questions: Sequence[Tensor], counts: Sequence[int], stop: Stop, total: int
    ) -> list[list[int]]:
        """For each question after the document, up to its count of greedy tokens, ending before any `stop`."""
        model, stops, found = self.model, _stop_tokens(stop), []

        def finished(most: Sequence[int], row: int, tokens: list[int]) -> bool:
            return tokens[-1] in stops or len(tokens) >= most[row]

        with model.running(total):
            if model.stack is None:
                pairs = zip(questions, counts, strict=True)
                return [_stock_answer(model, torch.cat([document, ids]), count, stops) for ids, count in pairs]
            prefix = self._prefill(model.stack, document, total)
            for group in _groups(list(map(len, questions))):
                ends = functools.partial(finished, counts[group])
                found += generate(model, prefix, questions[group], ends, max(counts[group]))
        return [[token for token in tokens if token not in stops] for tokens in found]

    def __call__(self, prompt: Tensor, count: int, stop: Stop = None) -> list[int]:
        """Up to `count` greedy tokens after a one-dimensional prompt."""
        return self.answers(prompt[:-1], [prompt[-1:]], [count], stop, len(prompt) + count)[0]


def _sampled(generator: torch.Generator, logits: Tensor) -> Tensor:
    values, tokens = (each.cpu() for each in logits.float().topk(min(_TOP_K, logits.shape[-1])))
    return tokens.gather(1, torch.multinomial((values / _TEMPERATURE).softmax(-1), 1, generator=generator))[:, 0]


def continue_all(
    model: LanguageModel, prompts: Sequence[np.ndarray], length: int, seed: int | None = None, stop: Stop = None
) -> list[list[int]]:
    """Each prompt and what follows it, up to `length` tokens or through a `stop`. With a `seed` it is sampled."""
    starts, stops = [torch.from_numpy(prompt[:length]) for prompt in prompts], _stop_tokens(stop)
    choose = greedy if seed is None else functools.partial(_sampled, torch.Generator().manual_seed(seed))
    with torch.no_grad(), model.running(length):
        if model.stack is None:
            written = [_stock_answer(model, ids, length - len(ids), []) for ids in starts]
        else:
            most = length - min(map(len, starts))
            written = generate(model, Prefix(), starts, lambda _, tokens: tokens[-1] in stops, most, choose)
    return [[*ids.tolist(), *tokens][:length] for ids, tokens in zip(starts, written, strict=True)]
