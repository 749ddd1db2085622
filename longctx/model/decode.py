"""Greedy answers, sampled text and the losses of continuations, each from as few prefills as will do."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.batch import Batch
from longctx.model.branches import Branch, Branches, Prefix, generate, greedy
from longctx.model.cache import KeyValues
from longctx.model.language import LanguageModel
from longctx.model.saved_prefill import SavedPrefill
from longctx.model.stack import Stack

Stop = int | Collection[int] | None
Report = Callable[[float], None]
"""It is told the share of some work that is done."""
_BRANCH_TOKENS = 2048
"""The most that go through a layer together, unless each pass has to fetch an offloaded cache."""
_OFFLOADED_SEGMENTS = 8
_SCORED_TOKENS = 512
_BREAK_EVEN_WIDTHS = 12
"""A prefill of this many times the model's width spends about as much on attention as on all else."""
_TOP_K, _TEMPERATURE = 40, 0.8


def _groups(stack: Stack, branches: Sequence[Branch]) -> Iterator[slice]:
    longest = max((len(branch.tokens) for branch in branches), default=1)
    rows = max(1, len(branches) if stack.settings.offload_cache else _BRANCH_TOKENS // longest)
    return (slice(start, start + rows) for start in range(0, len(branches), rows))


def _written_out(document: Tensor, branch: Branch) -> Tensor:
    """For a model that cannot mask or splice keys: the branch as one prompt, with the masked tokens cut out."""
    ids, kept = document.clone(), torch.ones(len(document), dtype=torch.bool)
    for low, high in branch.masked:
        kept[low:high] = False
    for start, tokens in branch.splices:
        ids[start : start + len(tokens)], kept[start : start + len(tokens)] = tokens, True
    return torch.cat([ids[: branch.start][kept[: branch.start]], branch.ids])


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

    def __init__(self, model: LanguageModel, saved: SavedPrefill | None = None) -> None:
        self.model, self._saved = model, saved
        self.report: Report = lambda _: None
        """After each layer, it is told the share that is done of the work that a prefill had left when it began."""
        self._cached, self._marks = torch.empty(0), list[int]()
        self._caches: list[KeyValues] = []

    def _feed(
        self,
        stack: Stack,
        ids: Tensor,
        position: int,
        replay: bool = False,
        keep: int = 1,
        after_layer: Callable[[int], None] = lambda _: None,
    ) -> Tensor:
        """Run tokens that start at `position`, and return the hidden states of the last `keep`."""
        batch = Batch.of(ids).to(self.model.device)
        batch.positions.add_(position)
        args = replace(self.model.attention_args(batch), queries=batch.positions[0] if replay else None)
        last = None if replay else torch.arange(len(ids) - keep, len(ids), device=self.model.device)
        hidden, layers = stack.embed(batch.ids), range(stack.depth)
        return stack.run(hidden, batch, args, layers, wanted=last, caches=self._caches, after_layer=after_layer)

    def _reuse(self, stack: Stack, document: Tensor, total: int, marks: list[int]) -> None:
        """Cut the caches back to the start that this document shares with the last, or begin new ones."""
        alike = self._caches and self._caches[0].capacity == total and set(marks) <= set(self._marks)
        common = min(len(document), len(self._cached)) if alike else 0
        shared = int((document[:common] == self._cached[:common]).cumprod(0).sum())
        if not shared or (marks and not shared == len(document) == len(self._cached)):
            self._caches, self._marks = [KeyValues(total, window, marks) for window in stack.windows], marks
        elif shared < len(self._cached):
            # A sliding layer keeps only its last tokens, so it is filled again from as far back as those can see.
            first = max(0, shared - sum(cache.window or 0 for cache in self._caches))
            for cache in self._caches:
                cache.rewind(first if cache.window else shared)
            for start in range(first, shared, chunk := stack.settings.prefill_chunk):
                self._feed(stack, document[start : min(shared, start + chunk)], start, replay=True)
            self._marks = []

    def _prefill(self, stack: Stack, document: Tensor, total: int, marks: list[int], keep: int = 0) -> list[Tensor]:
        """Fill the caches, a segment at a time. Return the hidden states of the last `keep` tokens, in pieces."""
        if keep:
            self._caches = []
        self._reuse(stack, document, total, marks)
        self._cached, end, size, kept = document[:0], len(document), stack.settings.prefill_chunk, []
        offloads, width = stack.settings.offload_cache, _BREAK_EVEN_WIDTHS * self.model.config.hidden_size
        size *= -(-total // (size * _OFFLOADED_SEGMENTS)) if offloads else 1
        if saved := self._saved if end - self._caches[0].length > size else None:
            key = [hashlib.sha256(document.cpu().numpy().tobytes()).hexdigest(), total, marks, keep]
            saved.begin(key, self._caches, torch.device("cpu") if offloads else self.model.device)
        first, last_saved = self._caches[0].length, end - max(keep, 1)

        def after_layer(start: int, stop: int, stop_if_asked: Callable[[], None] | None, layer: int) -> None:
            before, after, whole = (at * (at + width) - first * (first + width) for at in (start, stop, end))
            self.report((before + (after - before) * (layer + 1) / stack.depth) / whole)
            if stop_if_asked and layer + 1 < stack.depth:
                stop_if_asked()

        for start in range(first, end, size):
            stop = min(start + size, end)
            wanted = min(stop - start, stop - (end - keep))
            stopper = saved.stopper(self._caches) if saved and start <= last_saved else None
            watch = functools.partial(after_layer, start, stop, stopper)
            hidden = self._feed(stack, document[start:stop], start, keep=max(wanted, 1), after_layer=watch)
            kept += [hidden] * (wanted > 0)
            if saved and stop <= last_saved:
                saved.safe_point(self._caches)
        self._cached = document
        return kept

    def _prefix(self, stack: Stack, document: Tensor, total: int, branches: Sequence[Branch]) -> Prefix:
        starts = {at for branch in branches for at in branch.places(len(document))[1].unique().tolist()}
        marks = sorted(starts - {0, len(document)}) if any(stack.windows) else []  # only a sliding cache needs them
        self._prefill(stack, document, total, marks)
        return Prefix(self._caches, len(document))

    def _losses(self, features: Tensor, labels: Tensor) -> Tensor:
        pieces = zip(features.split(_SCORED_TOKENS), labels.to(features.device).split(_SCORED_TOKENS), strict=True)
        return torch.cat([F.cross_entropy(self.model.head(x), y, reduction="none") for x, y in pieces]).cpu()

    @torch.no_grad()
    def read(self, document: Tensor, tail: int, total: int) -> Tensor:
        """The losses of the document's last `tail` tokens."""
        model, stack = self.model, self.model.stack
        if stack is None:
            return _tail_losses(model, document, tail)
        with model.running(total):
            hidden = torch.cat(self._prefill(stack, document, total, [], keep=tail + 1), 1)
            return self._losses(stack.normalize(hidden)[0, :-1], document[-tail:])

    @torch.no_grad()
    def losses(
        self, document: Tensor, branches: Sequence[Branch], total: int, report: Report = lambda _: None
    ) -> list[Tensor]:
        """For each branch after the document, the losses of its tokens but the first. `report` follows the branches."""
        model, found = self.model, list[Tensor]()
        if model.stack is None:
            return [_tail_losses(model, _written_out(document, each), len(each.ids) - 1) for each in branches]
        with model.running(total):
            prefix = self._prefix(model.stack, document, total, branches)
            for group in _groups(model.stack, branches):
                report(len(found) / len(branches))
                rows = Branches(model, prefix, branches[group])
                for branch, features in zip(branches[group], rows.feed(rows.ids), strict=True):
                    found.append(self._losses(features[-len(branch.ids) : -1], branch.ids[1:]))
        return found

    @torch.no_grad()
    def answers(
        self, document: Tensor, questions: Sequence[Tensor | Branch], counts: Sequence[int], stop: Stop, total: int
    ) -> list[list[int]]:
        """For each question after the document, up to its count of greedy tokens, ending before any `stop`."""
        model, stops, found = self.model, _stop_tokens(stop), []
        branches = [each if isinstance(each, Branch) else Branch(each) for each in questions]

        def finished(most: Sequence[int], row: int, tokens: list[int]) -> bool:
            return tokens[-1] in stops or len(tokens) >= most[row]

        with model.running(total):
            if model.stack is None:
                pairs = zip(branches, counts, strict=True)
                return [_stock_answer(model, _written_out(document, each), count, stops) for each, count in pairs]
            prefix = self._prefix(model.stack, document, total, branches)
            for group in _groups(model.stack, branches):
                ends = functools.partial(finished, counts[group])
                found += generate(model, prefix, branches[group], ends, max(counts[group]))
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
            written = generate(
                model, Prefix(), list(map(Branch, starts)), lambda _, tokens: tokens[-1] in stops, most, choose
            )
    return [[*ids.tolist(), *tokens][:length] for ids, tokens in zip(starts, written, strict=True)]
