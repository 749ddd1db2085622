"""95% confidence intervals."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv, stdtrit


def proportion_interval(correct: int, trials: int) -> list[float]:
    """Clopper and Pearson's exact interval."""
    low = betaincinv(correct, trials - correct + 1, 0.025) if correct else 0.0
    high = betaincinv(correct + 1, trials - correct, 0.975) if correct < trials else 1.0
    return [round(float(low), 4), round(float(high), 4)]


def perplexity(loss: float) -> float:
    """Capped, so that a ruined model still gives a number that JSON can hold."""
    return math.exp(min(loss, 700)) if not math.isnan(loss) else math.exp(700)


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """Student's t. One value gives none."""
    if len(values) < 2:
        return None
    margin = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values))
    return [float(np.mean(values) + sign * margin) for sign in (-1, 1)]


def perplexity_interval(losses: Sequence[float]) -> list[float] | None:
    """Over the windows' mean losses."""
    bounds = mean_interval(losses)
    return bounds and [perplexity(bound) for bound in bounds]


def block_means(values: np.ndarray, size: int = 128) -> list[float]:
    """Neighbouring tokens are far from independent, so intervals are taken over blocks of them."""
    return [float(block.mean()) for block in np.array_split(values, max(1, len(values) // size))]


def ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> list[float]:
    """For the ratio of paired values' means: a percentile bootstrap, with a fixed seed."""
    draws = np.random.default_rng(0).integers(len(numerators), size=(2000, len(numerators)))
    ratios = numerators[draws].mean(1) / denominators[draws].mean(1).clip(min=1e-9)
    return [float(bound) for bound in np.quantile(ratios, [0.025, 0.975])]
