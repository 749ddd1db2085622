"""Positions for a short row that stands for a long one. Each key weighs as many tokens as it takes the place of."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_PIECES = 6


@dataclass(frozen=True)
class Placing:
    """Each tensor has an entry for each token."""

    positions: Tensor
    log_weights: Tensor
    pieces: Tensor | None = None
    """If given, a key has its weight only for the queries of later pieces."""

    def at(self, places: Tensor) -> "Placing":
        """For a row with branches, whose tokens share some `places`."""
        return Placing(
            self.positions[places], self.log_weights[places], None if self.pieces is None else self.pieces[places]
        )


def _placing(positions: np.ndarray, log_weights: np.ndarray) -> Placing:
    return Placing(torch.from_numpy(positions), torch.from_numpy(log_weights).float())


def in_pieces(free: np.ndarray, span: int, count: int) -> Placing:
    """For a pass through the whole model: unbroken pieces with even gaps, which open before `free` tokens."""
    index = np.arange(len(free))
    places = np.flatnonzero(free) if free.any() else index
    gap = max(span - len(free), 0) // (count - 1)
    pieces = np.searchsorted(places[np.arange(1, count) * len(places) // count], index, "right")
    weights = np.log1p(gap / np.maximum(np.bincount(pieces, free), 1))[pieces] * free
    return Placing(torch.from_numpy(index + gap * pieces), torch.from_numpy(weights).float(), torch.from_numpy(pieces))


def stretched(
    free: np.ndarray, span: int, window: int, far_share: float, rng: np.random.Generator
) -> tuple[Placing, Placing]:
    """For queries at the row's end: the `free` tokens spread over `span`, for the student and for the teacher.

    The two agree on every key inside the base's `window`. The teacher finds those beyond it in that window's far half,
    and gives them `far_share` of their weight.
    """
    room, places = np.ones(len(free)), np.flatnonzero(free)
    if span > len(free) and len(places):
        shares = rng.gamma(2, size=_PIECES)[np.arange(len(places)) * _PIECES // len(places)]
        room[places] += shares / shares.sum() * (span - len(free))
    before = np.cumsum(room) - room
    positions = (before + 1e-6 + (room - 1) * rng.random(len(room))).astype(np.int64)
    distances = positions[-1] - positions
    far = distances >= window
    seen = np.where(
        far, window // 2 + (distances - window + 1) * (window // 2 - 1) // max(distances[0] - window + 1, 1), distances
    )
    weights = np.log(room)
    return _placing(positions, weights), _placing(seen.max() - seen, weights + (far & free) * math.log(far_share))
