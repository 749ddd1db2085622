"""Positions for a few tokens that stand for many. Each key weighs as many tokens as it takes the place of."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

_PIECES = 6
_NEAR_FILL = 0.8
"""The share of the window that unrelated keys fill. A few heavy keys crowd a softmax more than many light ones."""
_AT_THE_START = 0.1
"""The share of passages that open the prompt, where a model is weakest."""


@dataclass(frozen=True)
class PositionMap:
    positions: Tensor  # [tokens]
    log_weights: Tensor  # [tokens], added to the attention logit of each as a key

    @classmethod
    def of(cls, positions: np.ndarray, weights: np.ndarray) -> Self:
        return cls(torch.from_numpy(positions).long(), torch.from_numpy(np.log(weights)).float())

    @classmethod
    def unweighted(cls, positions: Tensor) -> Self:
        return cls(positions, torch.zeros(len(positions)))

    def at(self, index: Tensor) -> Self:
        return type(self)(self.positions[index], self.log_weights[index])


def stretched(free: np.ndarray, span: int, rng: np.random.Generator) -> PositionMap:
    """Spread a row over `span` positions. Only its `free` tokens stand for others."""
    room, places = np.ones(len(free)), np.flatnonzero(free)
    if span > len(free) and len(places):
        shares = rng.gamma(2, size=_PIECES)[np.arange(len(places)) * _PIECES // len(places)]
        room[places] += shares / shares.sum() * (span - len(free))
    before = np.cumsum(room) - room
    return PositionMap.of((before + 1e-6 + (room - 1) * rng.random(len(room))).astype(np.int64), room)


@dataclass(frozen=True)
class FarLayout:
    """The tokens of a long sample, in this order after its first token."""

    passage: int
    far: int
    """Other rows' keys beyond the base's window."""
    near: int
    """Such keys inside it."""
    ending: int
    """The unbroken end, which holds the queries."""


def far_passage(
    layout: FarLayout, span: int, window: int, far_weight: float, rng: np.random.Generator, distance: float = 1
) -> tuple[PositionMap, PositionMap]:
    """The student's and the teacher's positions for a passage that lies beyond the base's `window`.

    Inside that window the two agree. The teacher finds the passage at full weight, between `distance` windows back and
    half as far. The other far keys lie there too, with a total weight of `far_weight` windows, whatever the `span`.
    """
    edge, farthest = max(span - window, 1), min(window, max(int(distance * window), 1 + layout.passage + layout.ending))
    start = max(0.0, rng.uniform(-_AT_THE_START, 1 - _AT_THE_START)) / (1 - _AT_THE_START)
    far, near = ((np.arange(count) + rng.random(count)) / count for count in (layout.far, layout.near))
    inside = np.concatenate([near * (window - layout.ending), window - layout.ending + np.arange(layout.ending)])
    near_weights = [_NEAR_FILL * (window - layout.ending) / layout.near] * layout.near + [1] * layout.ending

    def placed(first: int, room: int, shift: int, crowd: float) -> PositionMap:
        passage = math.floor(start * max(room - 1 - layout.passage, 0)) + 1 + np.arange(layout.passage)
        positions = np.concatenate([[0], first + passage, first + 1 + far * (room - 1), shift + inside])
        return PositionMap.of(
            positions, np.array([1] * (1 + layout.passage) + [crowd / layout.far] * layout.far + near_weights)
        )

    crowd = max(edge - layout.passage, 1)
    teacher = placed(window - farthest, farthest // 2, 0, min(crowd, far_weight * window))
    return placed(0, edge, span - window, crowd), teacher
