"""Attention samples: some cached tokens, the queries among them, and where the student and the teacher find each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from longctx.batch import Batch
from longctx.distil.dataset import DistillationData
from longctx.distil.positions import FarLayout, PositionMap, far_passage, stretched
from longctx.distil.qkv_cache import CachedRow
from longctx.distil.retrieval import Haystack, retrieval_example
from longctx.examples.windows import SINK_TOKENS

_QUERIES, _ASKING, _UNBROKEN = 1 / 8, 1 / 4, 3 / 8
"""As shares of a row: a sample's queries, the end that they lie in, and the end that keeps its own positions."""
_SHORT_SPANS = 0.3
"""The share of spans that are drawn evenly in their logarithm. In a wide window, short ones would otherwise be rare."""
_FAR_WINDOWS = 3
"""`far_share` is a share of this many windows."""


@dataclass(frozen=True)
class Crowd:
    """The size of a long sample, in shares of a row."""

    far: float
    near: float
    queries: float
    key_tokens: float
    """The share of the queries that are drawn in proportion to the teacher's gain from the passage."""


FOR_TRANSFER = Crowd(far=5 / 16, near=1 / 8, queries=3 / 32, key_tokens=0.5)
FOR_SEQUELS = Crowd(far=7 / 8, near=3 / 8, queries=3 / 32, key_tokens=0.85)


@dataclass(frozen=True)
class AttentionSample:
    slots: Tensor  # [tokens]: the place of each in the QKV cache, or -1
    documents: Tensor  # [tokens]: as in a `Batch`
    queries: Tensor  # [queries]: indices of tokens, ascending
    student: PositionMap
    teacher: PositionMap


def _share(share: float, data: DistillationData) -> int:
    return max(1, int(share * data.length))


def _weighted(data: DistillationData, placed: PositionMap) -> PositionMap:
    return PositionMap.unweighted(placed.positions) if data.settings.window == "plain" else placed


def _span(low: int, high: int, rng: np.random.Generator) -> int:
    return int(low * (high / low) ** rng.random() if rng.random() < _SHORT_SPANS else rng.integers(low, high + 1))


def _long_span(data: DistillationData, rng: np.random.Generator) -> int:
    least = min(data.base_window + data.length, data.target)
    return data.target if rng.random() < data.settings.full_span_share else _span(least, data.target, rng)


def near_sample(data: DistillationData, cached: CachedRow, stretch: bool, rng: np.random.Generator) -> AttentionSample:
    """Queries from a prefix of random length, unbroken or stretched within the base's window."""
    batch, most = cached.row.batch, cached.row.batch.length
    if cached.row.holds_conversations:
        placed, among = PositionMap.unweighted(batch.positions[0]), np.flatnonzero(batch.positions[0])
    else:
        size = int(rng.integers(most // (2 if stretch else 4), most + 1))
        among = np.arange(max(1, size - _share(_ASKING, data)) if stretch else 1, max(size, 2))
        index = np.arange(among[-1] + 1)
        free = (index >= SINK_TOKENS) & (index < size - _share(_UNBROKEN, data))
        placed = _weighted(data, stretched(free, _span(size, data.base_window, rng) if stretch else size, rng))
    queries = torch.from_numpy(np.sort(rng.permutation(among)[: _share(_QUERIES, data)]))
    tokens = torch.arange(int(queries[-1]) + 1)
    return AttentionSample(cached.start + tokens, batch.documents[0, tokens], queries, *[placed.at(tokens)] * 2)


def _keys_of(rows: Sequence[CachedRow], count: int, rng: np.random.Generator) -> np.ndarray:
    slots = [each.start + np.arange(SINK_TOKENS, each.row.batch.length) for each in rows]
    return rng.choice(np.concatenate(slots), count)


def far_sample(
    data: DistillationData, cached: CachedRow, rows: Sequence[CachedRow], crowd: Crowd, rng: np.random.Generator
) -> AttentionSample:
    """Queries in a sequel whose passage lies beyond the base's window, among keys from the other `rows`.

    The far keys come from its own excerpt where they can. A long prompt is mostly one document, whose words recur, and
    a student that has met only unrelated far text lets those draw attention from the near text.
    """
    row, gains = cached.row, cached.gains
    assert gains is not None
    own = cached.start + np.arange(row.batch.length)
    layout = FarLayout(len(own) - 1 - row.ending, _share(crowd.far, data), _share(crowd.near, data), row.ending)
    others = [each for each in rows if each is not cached] or rows
    if data.settings.distil.like_crowd:
        others = [each for each in others if each.row.kind == row.kind] or others
    alike = [each for each in others if row.excerpt and each.row.excerpt == row.excerpt] or others
    far, near = _keys_of(alike, layout.far, rng), _keys_of(others, layout.near, rng)
    slots = np.concatenate([own[: -row.ending], far, near, own[-row.ending :]])
    chances = crowd.key_tokens * gains / gains.sum() + (1 - crowd.key_tokens) / row.sequel
    picked = np.sort(rng.choice(row.sequel, min(row.sequel, _share(crowd.queries, data)), replace=False, p=chances))
    far_weight, distance = _FAR_WINDOWS * data.settings.distil.far_share, data.settings.distil.far_distance
    student, teacher = far_passage(layout, _long_span(data, rng), data.base_window, far_weight, rng, distance)
    return AttentionSample(
        torch.from_numpy(slots),
        torch.zeros(len(slots), dtype=torch.int32),
        torch.from_numpy(len(slots) - row.sequel + picked),
        _weighted(data, student),
        _weighted(data, teacher),
    )


def drill_sample(
    data: DistillationData, haystack: Haystack, start: int, rng: np.random.Generator
) -> tuple[Batch, AttentionSample]:
    """New needles and questions in the haystack that is cached from `start`. All but each answer's end are queries."""
    own = data.settings.distil
    needles = data.needles.draw(rng, own.drills, own.lone_share, own.private_share)
    if own.ending_share:
        kept = len(haystack.text) - int(rng.uniform(0, own.ending_share) * len(haystack.text))
        haystack = replace(haystack, text=haystack.text[:kept])
    example = retrieval_example(
        data.tokenizer,
        haystack,
        needles,
        data.base_window,
        rng,
        own.first_token_weight,
        own.late_weight,
        own.opening_share,
    )
    row, cached = example.row, example.in_haystack
    queries = (~cached & ~(row.answer[0] & ~row.answer[0].roll(-1))).nonzero()[:, 0]
    free = np.bincount(row.positions[0], row.stands_in[0]) > 0  # by position, since the branches share theirs
    placed = _weighted(data, stretched(free, _long_span(data, rng), rng)).at(row.positions[0])
    slots = torch.where(cached, start + cached.cumsum(0) - 1, -1)
    return row, AttentionSample(slots, row.documents[0], queries, placed, placed)
