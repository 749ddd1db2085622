"""Many short continuations of one cached prefix. They go through each layer together, and none sees another."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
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
Spans = tuple[tuple[int, int], ...]
Stretch = tuple[slice | Tensor, Tensor | None]
"""Some keys of the prefix, and the [rows, tokens] that do not see them, if there are any."""
_UNSEEN = -1e30
_GATHERED_BELOW = 1024
"""Fewer keys than this cost less to copy than a call of the kernel does."""
_MERGED_ELEMENTS = 2**22


@dataclass(frozen=True)
class Prefix:
    caches: Sequence[KeyValues] = ()
    length: int = 0


@dataclass(frozen=True)
class Branch:
    ids: Tensor
    masked: Spans = ()
    """Spans of the prefix whose keys this branch does not see."""
    start: int | None = None
    """Where `ids` go. The prefix is cut there. Unset is its end."""
    splices: tuple[tuple[int, Tensor], ...] = ()
    """Tokens that replace the prefix's from a position on, in order. The prefix after them has not seen them."""

    @property
    def tokens(self) -> Tensor:
        return torch.cat([*(ids for _, ids in self.splices), self.ids])

    @property
    def hidden(self) -> Spans:
        return (*self.masked, *((start, start + len(ids)) for start, ids in self.splices))

    def places(self, prefix_length: int) -> Tensor:
        """[2, tokens]: each token's position, and how many tokens of the prefix lie before its piece."""
        pieces = [*self.splices, (prefix_length if self.start is None else self.start, self.ids)]
        starts = torch.cat([torch.full((len(ids),), start) for start, ids in pieces])
        return torch.stack([starts + torch.cat([torch.arange(len(ids)) for _, ids in pieces]), starts])


def _merged(first: Partial, others: Iterable[Partial]) -> Partial:
    """Softmax over the keys of all the parts. Small ones are taken many at a time."""
    merged, rest, size = first, iter(others), max(1, _MERGED_ELEMENTS // first[0].numel())
    while block := list(itertools.islice(rest, size)):
        outputs, totals = (torch.stack([x.float() for x in each]) for each in zip(merged, *block, strict=True))
        merged = outputs.mul_(totals.softmax(0)[..., None]).sum(0), totals.logsumexp(0)
    return merged


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Partial:
    """`visible` is [rows, tokens, keys]. A query that sees no key gets a total of about zero."""
    logits = (q @ k.mT).float().mul_(scale)
    logits.unflatten(2, (-1, visible.shape[1])).masked_fill_(~visible[:, None, None], _UNSEEN)
    return logits.softmax(-1).to(v.dtype) @ v, logits.logsumexp(-1)


class Branches:
    """The rows are padded on the left, so that all of them take their next token in the same column."""

    def __init__(self, model: LanguageModel, prefix: Prefix, branches: Sequence[Branch], room: int = 0) -> None:
        assert model.stack is not None
        self.model, self.stack, self.prefix = model, model.stack, prefix
        longest = max(len(branch.tokens) for branch in branches)

        def padded(rows: Iterable[Tensor]) -> Tensor:
            return torch.stack([F.pad(row, (longest - row.shape[-1], 0)) for row in rows])

        self.ids = padded(branch.tokens for branch in branches).to(model.device)
        positions, starts = padded(branch.places(prefix.length) for branch in branches).unbind(1)  # [rows, columns]
        is_real = padded(torch.ones(len(branch.tokens), dtype=torch.bool) for branch in branches)
        self._positions = torch.cat([positions, positions[:, -1:] + 1 + torch.arange(room)], 1).to(model.device)
        self._starts = torch.cat([starts, starts[:, -1:].expand(-1, room)], 1)
        self._is_real = F.pad(is_real, (0, room), value=True).to(model.device)
        # Between two of these edges, a query sees all of the prefix's keys or none.
        edges = {0, *starts.unique().tolist(), *(at for each in branches for span in each.hidden for at in span)}
        self._edges = torch.tensor(sorted(at for at in edges if at <= prefix.length))
        self._shown = torch.ones(len(branches), len(self._edges), dtype=torch.bool)  # [rows, the stretch from an edge]
        for row, branch in enumerate(branches):
            for low, high in branch.hidden:
                self._shown[row] &= (self._edges < low) | (self._edges >= high)
        self._caches = [KeyValues(longest + room) for _ in range(self.stack.depth)] if room else []
        self._columns = slice(0, 0)

    def feed(self, ids: Tensor) -> Tensor:
        """Append [rows, tokens], and return the output head's input at each."""
        self._columns = slice(self._columns.stop, self._columns.stop + ids.shape[1])
        batch = Batch.of(ids).to(self.model.device)
        batch.positions.copy_(self._positions[:, self._columns])
        args = AttentionArgs(attend=functools.partial(self._attend, self._stretches(), functools.cache(self._window)))
        return self.stack.normalize(self.stack.run(self.stack.embed(batch.ids), batch, args, range(self.stack.depth)))

    def _stretches(self) -> list[Stretch]:
        """The parts of the prefix that a new token sees. Short ones that the same tokens see are gathered into one."""
        edges, starts, device = self._edges.tolist(), self._starts[:, self._columns], self.model.device
        seen = self._shown.T[:-1, :, None] & (self._edges[1:, None, None] <= starts)  # [stretches, rows, tokens]
        alike: dict[int | bytes, list[int]] = {}
        for at in seen.flatten(1).any(1).nonzero()[:, 0].tolist():
            is_short = edges[at + 1] - edges[at] < _GATHERED_BELOW
            alike.setdefault(seen[at].numpy().tobytes() if is_short else at, []).append(at)
        found = []
        for first, *others in alike.values():
            keys: slice | Tensor = slice(edges[first], edges[first + 1])
            if others:
                keys = torch.cat([torch.arange(edges[at], edges[at + 1]) for at in (first, *others)]).to(device)
            found.append((keys, None if seen[first].all() else ~seen[first].to(device)))
        return found

    def _window(self, window: int) -> list[tuple[int, Tensor]]:
        """For a sliding layer: each start, and which of the keys before it are visible, as [rows, tokens, keys]."""
        starts, positions, found = self._starts[:, self._columns], self._positions[:, self._columns].cpu(), []
        for start in filter(None, starts.unique().tolist()):
            keys = torch.arange(max(0, start - window), start)
            shown = self._shown[:, None, torch.searchsorted(self._edges, keys, right=True) - 1]
            visible = shown & (starts == start)[..., None] & (positions[..., None] - keys < window)
            found.append((start, visible.to(self.model.device)))
        return found

    def _attend(
        self,
        stretches: Sequence[Stretch],
        windows: Callable[[int], list[tuple[int, Tensor]]],
        inputs: AttentionInputs,
    ) -> Tensor:
        rows, heads, tokens, width = inputs.query.shape
        window, keys, values = self.stack.windows[inputs.layer], inputs.key, inputs.value
        if self._caches:
            keys, values = self._caches[inputs.layer].extend(keys, values)
        query = inputs.query.reshape(rows, keys.shape[1], -1, width)  # a group's heads share one product
        positions = self._positions[:, : keys.shape[2]]
        distances = positions[:, -tokens:, None] - positions[:, None]  # [rows, tokens, keys]
        visible = (distances >= 0) & (distances < (window or torch.inf)) & self._is_real[:, None, : keys.shape[2]]
        with torch.autocast(query.device.type, enabled=False):
            found = _masked_attention(query, keys, values, visible, inputs.scale)
            if self.prefix.length:
                cache = self.prefix.caches[inputs.layer]
                if cache.window:
                    found = _merged(found, _in_windows(query, cache, windows(cache.window), inputs.scale))
                else:
                    found = _merged(found, _in_stretches(query, cache, stretches, inputs.scale, self.model.kernel))
        return found[0].reshape(rows, heads, tokens, -1).transpose(1, 2)


def _in_windows(q: Tensor, cache: KeyValues, windows: Sequence[tuple[int, Tensor]], scale: float) -> Iterator[Partial]:
    for start, visible in windows:
        k, v = (x.to(q.device) for x in cache.window_before(start))
        yield _masked_attention(q, k, v, visible[..., -k.shape[2] :], scale)


def _in_stretches(
    q: Tensor,
    cache: KeyValues,
    stretches: Sequence[Stretch],
    scale: float,
    kernel: torch.dtype | None,
) -> Iterator[Partial]:
    """The fused kernel takes each stretch with all the queries, so there is no mask of queries by keys."""
    (k, v), queries = cache.contents_on(q.device), q.transpose(0, 1).flatten(1, 2)[None]
    for at, unseen in stretches:
        found = attend_with_totals(queries, k[:, :, at], v[:, :, at], False, scale, kernel)
        output, total = (x[0].unflatten(1, (len(q), -1)).transpose(0, 1) for x in found)
        if unseen is not None:
            total = total.unflatten(2, (-1, unseen.shape[1])).masked_fill(unseen[:, None, None], _UNSEEN).flatten(2)
        yield output, total


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


@torch.no_grad()
def generate(
    model: LanguageModel,
    prefix: Prefix,
    prompts: Sequence[Branch],
    finished: Callable[[int, list[int]], bool],
    most: int,
    choose: Callable[[Tensor], Tensor] = greedy,
) -> list[list[int]]:
    """The decoding loop. A row gets up to `most` tokens, and ends when `finished` says so of its number and tokens."""
    branches = Branches(model, prefix, prompts, most)
    ids, written, going = branches.ids, [list[int]() for _ in prompts], list(range(len(prompts)))
    for _ in range(most):
        ids = choose(model.head(branches.feed(ids)[:, -1]))[:, None]
        tokens = ids[:, 0].tolist()
        for row in going:
            written[row].append(tokens[row])
        if not (going := [row for row in going if not finished(row, written[row])]):
            break
    return written
