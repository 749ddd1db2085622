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


def perplexity_interval(losses: Sequence[float]) -> list[float] | None:
    """Student's t over the windows' mean losses. One window gives none."""
    if len(losses) < 2:
        return None
    margin = stdtrit(len(losses) - 1, 0.975) * np.std(losses, ddof=1) / math.sqrt(len(losses))
    return [perplexity(float(np.mean(losses) + sign * margin)) for sign in (-1, 1)]
