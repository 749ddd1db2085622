"""Many short continuations of one cached prefix. They go through each layer together, and none sees another."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from longctx.batch import Batch
from longctx.model.attention import AttentionArgs, AttentionInputs, attend_with_totals
from longctx.model.cache import KeyValues
from longctx.model.language import LanguageModel

Partial = tuple[Tensor, Tensor]
"""Attention over some of the keys, [rows, key heads, queries, width], and the log of each query's softmax total."""


@dataclass(frozen=True)
class Prefix:
    caches: Sequence[KeyValues] = ()
    length: int = 0


@dataclass(frozen=True)
class Branch:
    ids: Tensor
    masked: tuple[tuple[int, int], ...] = ()
    """Spans of the prefix, in order, whose keys this branch does not see."""


def _merged(first: Partial, second: Partial) -> Partial:
    share = torch.sigmoid(second[1] - first[1])[..., None]
    return first[0].lerp(second[0].to(first[0].dtype), share.to(first[0].dtype)), first[1].logaddexp(second[1])


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Partial:
    """`visible` is [rows, tokens, keys]. A query that sees no key gets a total of about zero."""
    logits = (q @ k.mT).float().mul_(scale)
    logits.unflatten(2, (-1, visible.shape[1])).masked_fill_(~visible[:, None, None], -1e30)
    return logits.softmax(-1).to(v.dtype) @ v, logits.logsumexp(-1)


class Branches:
    """The rows are padded on the left, so that all of them take their next token in the same column."""

    def __init__(self, model: LanguageModel, prefix: Prefix, branches: Sequence[Branch], room: int = 0) -> None:
        assert model.stack is not None
        self.model, self.stack, self.prefix = model, model.stack, prefix
        self._masked = [branch.masked for branch in branches]
        longest = max(len(branch.ids) for branch in branches)
        self.ids = torch.stack([F.pad(each.ids, (longest - len(each.ids), 0)) for each in branches]).to(model.device)
        self._padding = torch.tensor([[longest - len(branch.ids)] for branch in branches], device=model.device)
        self._caches = [KeyValues(longest + room) for _ in range(self.stack.depth)]

    def feed(self, ids: Tensor) -> Tensor:
        """Append [rows, tokens], and return the output head's input at each."""
        batch = Batch.of(ids).to(self.model.device)
        batch.positions.add_(self.prefix.length + self._caches[0].length - self._padding)
        args, layers = AttentionArgs(attend=self._attend), range(self.stack.depth)
        return self.stack.normalize(self.stack.run(self.stack.embed(batch.ids), batch, args, layers))

    def _attend(self, inputs: AttentionInputs) -> Tensor:
        rows, heads, tokens, width = inputs.query.shape
        window = self.stack.windows[inputs.layer]
        keys, values = self._caches[inputs.layer].extend(inputs.key, inputs.value)
        query = inputs.query.reshape(rows, keys.shape[1], -1, width)  # a group's heads share one product
        columns = torch.arange(keys.shape[2], device=keys.device) - self._padding  # [rows, keys]
        distances = columns[:, -tokens:, None] - columns[:, None]  # [rows, tokens, keys]
        visible = (distances >= 0) & (distances < (window or torch.inf)) & (columns[:, None] >= 0)
        with torch.autocast(query.device.type, enabled=False):
            found = _masked_attention(query, keys, values, visible, inputs.scale)
            if self.prefix.length:
                keys, values = (x.to(query.device) for x in self.prefix.caches[inputs.layer].contents())
                if window and window < self.prefix.length + self._caches[0].capacity:
                    past = self._in_window(query, keys, values, columns[:, -tokens:], window, inputs.scale)
                else:
                    past = self._in_prefix(query, keys, values, inputs.scale)
                found = _merged(found, past)
        return found[0].reshape(rows, heads, tokens, -1).transpose(1, 2)

    def _in_window(self, q: Tensor, k: Tensor, v: Tensor, columns: Tensor, window: int, scale: float) -> Partial:
        k, v, end = k[:, :, -window:], v[:, :, -window:], self.prefix.length
        positions = torch.arange(end - k.shape[2], end, device=k.device)
        visible = end + columns[..., None] - positions < window
        for row, spans in enumerate(self._masked):
            for low, high in spans:
                visible[row] &= (positions < low) | (positions >= high)
        return _masked_attention(q, k, v, visible, scale)

    def _in_prefix(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Partial:
        """The fused kernel takes each unmasked stretch of keys, so there is no mask of queries by keys."""
        outputs, totals, done = [], [], 0
        for spans, alike in itertools.groupby(self._masked):
            rows = len(list(alike))
            queries = q[done : done + rows].transpose(0, 1).flatten(1, 2)[None]
            edges = [0, *itertools.chain(*spans), self.prefix.length]
            stretches = [slice(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if high > low]
            parts = (attend_with_totals(queries, k[:, :, at], v[:, :, at], False, scale) for at in stretches)
            output, total = (x[0].unflatten(1, (rows, -1)).transpose(0, 1) for x in functools.reduce(_merged, parts))
            outputs.append(output)
            totals.append(total)
            done += rows
        return torch.cat(outputs), torch.cat(totals)


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


@torch.no_grad()
def generate(
    model: LanguageModel,
    prefix: Prefix,
    prompts: Sequence[Tensor],
    finished: Callable[[int, list[int]], bool],
    most: int,
    choose: Callable[[Tensor], Tensor] = greedy,
) -> list[list[int]]:
    """The decoding loop. A row gets up to `most` tokens, and ends when `finished` says so of its number and tokens."""
    branches = Branches(model, prefix, [Branch(ids) for ids in prompts], most)
    ids, written, going = branches.ids, [list[int]() for _ in prompts], list(range(len(prompts)))
    for _ in range(most):
        ids = choose(model.head(branches.feed(ids)[:, -1]))[:, None]
        tokens = ids[:, 0].tolist()
        for row in going:
            written[row].append(tokens[row])
        if not (going := [row for row in going if not finished(row, written[row])]):
            break
    return written
