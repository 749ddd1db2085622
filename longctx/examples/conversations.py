"""Conversations as training rows. Each is a row of its own, whole, so it starts and is seen as it would be alone."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from longctx.batch import Batch
from longctx.data.corpus import Corpus
from longctx.errors import LongctxError

_PADDED_TO = 32
"""Rows of one length share a pass."""
_TOKENS_AT_A_TIME = 2**22


@dataclass(frozen=True, eq=False)
class Conversations:
    corpus: Corpus
    window: int
    _slots: dict[int, list[list[int]]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if not self._scores.any():
            raise LongctxError(
                f"No token of {self.corpus.name} is scored: no message has the assistant's role, under any usual name, "
                "and any words. Call that role assistant, and give its words in content."
            )
        if not len(self.usable):
            raise LongctxError(
                f"No conversation of {self.corpus.name} fits the window of {self.window:,} tokens. The shortest has "
                f"{self.corpus.sizes[self._scores].min():,}."
            )

    def _blocks(self) -> Iterable[np.ndarray]:
        size = len(self.corpus)
        return (np.arange(start, min(start + _TOKENS_AT_A_TIME, size)) for start in range(0, size, _TOKENS_AT_A_TIME))

    @functools.cached_property
    def _scores(self) -> np.ndarray:
        found = np.zeros(len(self.corpus.sizes), bool)
        for index in self._blocks():
            found[self.corpus.documents(index[self.corpus.scored(index)]) - 1] = True
        return found

    @functools.cached_property
    def usable(self) -> np.ndarray:
        return np.flatnonzero(self._scores & (self.corpus.sizes <= self.window))

    def describe(self) -> str:
        return (
            f"{len(self.usable):,} conversations train whole. Left out: {(self.corpus.sizes > self.window).sum():,} "
            f"that are longer than the window of {self.window:,} tokens, and {(~self._scores).sum():,} with no answer."
        )

    def tokens_among(self, candidates: Iterable[int]) -> list[int]:
        """Those that occur in the conversations."""
        wanted = list(candidates)
        return sorted(
            {int(token) for index in self._blocks() for token in np.intersect1d(self.corpus.ids(index), wanted)}
        )

    def slots(self, tokens: int) -> list[list[int]]:
        """The conversations, shuffled into groups of up to `tokens`. A longer one is a group alone."""
        if tokens not in self._slots:
            groups, room, sizes = list[list[int]](), 0, self.corpus.sizes
            for index in np.random.default_rng(0).permutation(self.usable).tolist():
                if sizes[index] > room:
                    groups.append([])
                    room = tokens
                groups[-1].append(index)
                room -= sizes[index]
            self._slots[tokens] = groups
        return self._slots[tokens]

    def row(self, index: int) -> Batch:
        places = np.arange(*(self.corpus.offsets[index : index + 2] - self.corpus.offsets[0]))
        padding = (0, min(-len(places) % _PADDED_TO, self.window - len(places)))
        row = Batch.of(torch.from_numpy(np.pad(self.corpus.ids(places), padding, "edge")))
        return replace(row, weights=row.weights * torch.from_numpy(np.pad(self.corpus.scored(places), padding)))
