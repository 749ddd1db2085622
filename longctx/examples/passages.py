"""Passages of real text, each with the sequel that really follows it."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from longctx.data.corpus import Corpus

COPY_TOKENS = 8
MOST_COPIED = 0.2
"""A sequel that repeats more of its passage than this lets any model gain over a nat, which swamps the mean."""


@dataclass(frozen=True)
class Pair:
    passage: np.ndarray
    sequel: np.ndarray
    document: int


def copied_share(passage: np.ndarray, sequel: np.ndarray) -> float:
    """The share of the sequel's tokens that lie in a run of `COPY_TOKENS` which the passage has too."""
    if min(len(passage), len(sequel)) < COPY_TOKENS:
        return 0.0
    runs = {run.tobytes() for run in sliding_window_view(passage, COPY_TOKENS)}
    starts = [run.tobytes() in runs for run in sliding_window_view(sequel, COPY_TOKENS)]
    return float((np.convolve(starts, np.ones(COPY_TOKENS)) > 0).mean())


def draw_pairs(
    corpus: Corpus, passage: int, sequel: int, count: int, rng: np.random.Generator
) -> tuple[list[Pair], int]:
    """Up to `count` pairs that do not overlap, from each document in turn, and how many were left out as copies."""
    size = passage + sequel
    documents = rng.permutation(np.flatnonzero(corpus.sizes > size))[: 4 * count]
    slots = {int(each): list(rng.permutation((corpus.sizes[each] - 1) // size)[: 4 * count]) for each in documents}
    pairs, copies = list[Pair](), 0
    while slots and len(pairs) < count:
        document = next(iter(slots))
        left = slots.pop(document)
        ids = corpus.ids(corpus.starts[document] + left.pop() * size + np.arange(size))
        if copied_share(ids[:passage], ids[passage:]) > MOST_COPIED:
            copies += 1
        else:
            pairs.append(Pair(ids[:passage], ids[passage:], document))
        if left:
            slots[document] = left
    return pairs, copies
