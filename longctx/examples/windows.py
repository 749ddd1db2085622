"""Windows of a corpus: at true length, or fewer tokens spread over it by skips."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from longctx.batch import Batch
from longctx.config.sections.windows import WindowSettings
from longctx.data.corpus import Corpus
from longctx.errors import LongctxError
from longctx.examples.needles import Task

SINK_TOKENS = 4
"""Models park spare attention on the first tokens, so those stand only for themselves."""
FULL = WindowSettings()


def window_starts(corpora: Sequence[Corpus], length: int, stride: int | None = None) -> list[tuple[Corpus, int]]:
    """Whole windows from each document's start; a shorter document is joined with those after it.

    Every document's first window comes before any second one, so that a few windows cover many documents.
    """
    documents = []
    for corpus in corpora:
        size, free = length - len(corpus.start_tokens), 0
        for start, end in itertools.pairwise(corpus.starts.tolist()):
            if start >= free and start + size <= len(corpus):
                documents.append((corpus, range(start, max(start, end - size) + 1, stride or size)))
                free = start + size
    ranked = [(rank, corpus, start) for corpus, starts in documents for rank, start in enumerate(starts)]
    return [(corpus, start) for _, corpus, start in sorted(ranked, key=lambda item: item[0])]


def _skips(count: int, total: int, shape: WindowSettings, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """For each of `count` tokens: how many positions were skipped before it, and whether it is worth scoring."""
    if not total:
        return np.zeros(count, np.int64), np.ones(count, bool)
    chunks, token = shape.skip_chunks, np.arange(count)
    if shape.skip_layout == "tail":
        # An unbroken recent context, after an even sample of all that lies before it.
        spread = (np.arange(1, chunks) + rng.random(chunks - 1) - 0.5) * total / chunks
        before = np.concatenate([[0], spread, [total]]).astype(np.int64)
        return before[np.minimum(2 * token * chunks // max(count - 1, 1), chunks)], token >= count * 3 // 4
    before = np.concatenate([[0], np.sort(rng.integers(0, total + 1, chunks - 2)), [total]])
    # Counted from the end, so that the last token always lies at the end of the span.
    chunk = chunks - 1 - token[::-1] * chunks // count
    # Just after a gap a token has no context, and its loss says nothing about the positions.
    settled = (chunk == 0) | (token - np.searchsorted(chunk, chunk) >= count // chunks // 8)
    return before[chunk], settled


def cut_window(
    corpus: Corpus,
    start: int,
    span: int,
    rng: np.random.Generator | None = None,
    shape: WindowSettings = FULL,
    task: Task | None = None,
    *,
    answer_weight: float = 1.0,
    isolate: bool = False,
) -> Batch:
    """One row that covers `span` positions. A `task`'s needle lies at a random depth, and its answer comes last."""
    rng = rng or np.random.default_rng(0)
    tokens, head = shape.real_tokens(span), task.head if task else corpus.start_tokens
    count = tokens - (task.size if task else len(head))
    if count < 1:
        raise LongctxError(f"A window of {tokens} tokens is too short: its prompt alone takes {tokens - count}.")
    corpus.require(count, f"a window of {tokens:,}")
    skipped, settled = _skips(count, span - tokens, shape, rng)
    # The text skips as the positions do, or as far as the corpus allows: it is never repeated.
    slack = min(span - tokens, len(corpus) - count)
    index = min(start, len(corpus) - count - slack) + np.arange(count) + skipped * slack // max(span - tokens, 1)

    depth = int(rng.integers(count + 1)) if task else count
    needle, tail = (np.concatenate(task.needles), np.concatenate([task.tail, task.answer])) if task else (head[:0],) * 2
    origin = [np.zeros(len(head)), np.arange(depth), np.full(len(needle), max(depth - 1, 0)), np.arange(depth, count)]
    nearest = np.concatenate([*origin, np.full(len(tail), count - 1)]).astype(np.int64)  # each token's haystack token
    is_text = np.repeat([False, True, False, True, False], [len(head), depth, len(needle), count - depth, len(tail)])
    ids = corpus.ids(index)[nearest]
    ids[~is_text] = np.concatenate([head, needle, tail])
    answer = np.arange(tokens) >= tokens - (len(task.answer) if task else 0)
    weights = np.where(answer, answer_weight, is_text & (settled & corpus.scored(index))[nearest])
    documents = np.zeros(tokens, np.int64)
    if isolate and not task:  # a question must see its needle
        documents = (corpus.documents(index) - corpus.documents(index[:1]))[nearest]
        weights[1:][np.diff(documents) > 0] = 0
    weights[0] = 0
    stands_in = is_text & (np.arange(tokens) >= SINK_TOKENS) & (shape.kind(span) == "weighted")
    columns = (
        ids,
        weights.astype(np.float32),
        np.arange(tokens) + skipped[nearest],
        stands_in,
        documents.astype(np.int32),
        answer,
    )
    return Batch(*(torch.from_numpy(column)[None] for column in columns))


def repeat_row(corpus: Corpus, length: int, vocabulary: int, rng: np.random.Generator) -> Batch:
    """A random pattern of 4 to 16 tokens over and over, scored where it can be copied."""
    head, period = corpus.start_tokens, int(rng.integers(4, 17))
    body = np.resize(rng.integers(vocabulary, size=period), length - len(head))
    row = Batch.of(torch.from_numpy(np.concatenate([head, body])))
    row.weights[:, : len(head) + period + 1] = 0
    return row
