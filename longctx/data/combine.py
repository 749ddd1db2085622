"""New corpora from prepared ones: without duplicates, and several sources in their shares."""

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

from longctx.data.corpus import Corpus, joined

_RUNS_OF_A_SOURCE = 64
_TOKENS_AT_A_TIME = 2**20


def _digest(corpus: Corpus, start: int, size: int) -> bytes:
    sha = hashlib.sha256()
    for low in range(start, start + size, _TOKENS_AT_A_TIME):
        sha.update(corpus.ids(np.arange(low, min(low + _TOKENS_AT_A_TIME, start + size))).tobytes())
    return sha.digest()


def duplicates(corpus: Corpus, others: Sequence[Corpus]) -> np.ndarray:
    """For each document, whether one of `others` has it too."""
    starts, sizes = corpus.starts[:-1], corpus.sizes
    found = np.zeros(len(sizes), bool)
    for other in others:
        theirs = zip(other.starts[:-1].tolist(), other.sizes.tolist(), strict=True)
        known = {_digest(other, start, size) for start, size in theirs}
        for index in np.flatnonzero(np.isin(sizes, other.sizes)):
            found[index] |= _digest(corpus, starts[index], sizes[index]) in known
        # The token budget may have cut the last one short.
        size, longer = other.sizes[-1], np.flatnonzero(sizes > other.sizes[-1])
        for index in longer[corpus.ids(starts[longer] + size - 1) == other.ids(np.array(len(other) - 1))]:
            found[index] |= other.is_cut and _digest(corpus, starts[index], size) in known
    return found


def without(corpus: Corpus, unwanted: np.ndarray) -> Corpus:
    edges = np.flatnonzero(np.diff(np.concatenate([[True], unwanted, [True]])))
    bounds = corpus.starts[edges].reshape(-1, 2)
    return joined(corpus.name, [corpus.between(start, end) for start, end in bounds])


def _runs(corpus: Corpus, tokens: int) -> list[tuple[float, Corpus]]:
    """Runs of documents that add up to `tokens`, from the start again if need be, each with its place from 0 to 1."""
    marks = np.linspace(0, len(corpus), _RUNS_OF_A_SOURCE + 1)
    bounds = np.unique(corpus.starts[np.searchsorted(corpus.starts, marks)]).tolist()
    runs, taken = [], 0
    for start, end in itertools.cycle(itertools.pairwise(bounds) if tokens < 4 * len(corpus) else [(0, len(corpus))]):
        runs.append((taken / tokens, corpus.between(start, min(end, start + tokens - taken))))
        taken += len(runs[-1][1])
        if taken == tokens:
            break
    return runs


def mixed(parts: Sequence[Corpus], weights: Sequence[float], budget: int, repeat: bool) -> Corpus:
    """The parts in turn, each with its weight's share of the tokens.

    With `repeat`, small ones are used again so that none of a large one is lost. Without it they give what they have.
    """
    shares = np.array(weights or [len(part) for part in parts], float)
    shares /= shares.sum()
    whole = max(len(part) / share for part, share in zip(parts, shares, strict=True))
    total = min(budget, whole if repeat else sum(map(len, parts)))
    runs = []
    for part, share in zip(parts, shares, strict=True):
        runs += _runs(part, min(max(round(share * total), 1), budget if repeat else len(part)))
    return joined(" + ".join(part.name for part in parts), [run for _, run in sorted(runs, key=lambda run: run[0])])
