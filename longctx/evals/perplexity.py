"""Token-weighted perplexity over windows cut from each document's start."""

from collections.abc import Sequence
from typing import Any

import torch

from longctx.data.corpus import Corpus
from longctx.evals import intervals
from longctx.examples.windows import cut_window, window_starts
from longctx.model.language import LanguageModel
from longctx.runtime import console, processes


def perplexity_windows(
    corpora: Sequence[Corpus], length: int, stride: int | None = None, max_windows: int | None = None
) -> list[tuple[Corpus, int]]:
    windows = window_starts(corpora, length, stride)[:max_windows]
    if not windows:
        max(corpora, key=len).require(length, "a perplexity window, which never repeats text,")
    return windows


@torch.no_grad()
def measure_perplexity(
    model: LanguageModel, windows: Sequence[tuple[Corpus, int]], length: int, positions: int | None = None
) -> dict[str, Any]:
    def score(window: tuple[Corpus, int]) -> tuple[float, int]:
        batch = cut_window(*window, length).sampled(positions)
        return float(model(batch).nll.double().sum()), int(batch.weights.count_nonzero())

    sums: list[tuple[float, int]] = []
    with console.progress(f"Perplexity at {length:,}", len(windows)) as advance:
        for start in range(0, len(windows), processes.count()):
            sums += processes.share(score, windows[start : start + processes.count()])
            advance(len(sums), f"window {len(sums)} of {len(windows)}")
    tokens = sum(count for _, count in sums)
    return {
        "length": length,
        "tokens": tokens,
        "perplexity": intervals.perplexity(sum(total for total, _ in sums) / max(tokens, 1)),
        "interval": intervals.perplexity_interval([total / count for total, count in sums if count]),
        "windows": len(windows),
        "sampled_positions": positions if positions and positions < length - 1 else None,
    }
