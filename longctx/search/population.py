"""What both strategies share: ranking by DEAP, its random state, and the record of a generation."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from deap import base, tools

from longctx.rope.factors import RopeFactors


class _Loss(base.Fitness):
    weights = (-1.0,)


@dataclass(frozen=True)
class _Individual:
    factors: RopeFactors
    fitness: _Loss


@dataclass(frozen=True)
class Generation:
    best: RopeFactors
    loss: float
    """On the fitted windows for `genetic`, and on the validation windows for `memetic`. NaN if time ran out first."""
    note: str = ""


def fittest(candidates: Sequence[RopeFactors], losses: Sequence[float], count: int) -> list[RopeFactors]:
    """The best first. The losses hold no NaN, which `selBest` could put on top."""
    individuals = [_Individual(c, _Loss((loss,))) for c, loss in dict(zip(candidates, losses, strict=True)).items()]
    return [individual.factors for individual in tools.selBest(individuals, count)]


@contextmanager
def seeded(seed: int, generation: int) -> Iterator[None]:
    """DEAP draws from the global `random`, so a generation's children are bred under a state of their own."""
    outer = random.getstate()
    random.seed(f"{seed}/{generation}")
    try:
        yield
    finally:
        random.setstate(outer)
