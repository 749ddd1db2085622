"""LongRoPE's evolutionary search (arXiv 2402.13753), as published."""

import itertools
import random
from collections.abc import Iterator, Sequence

from deap import tools

from longctx.config.sections.search import SearchSettings
from longctx.rope.factors import RopeFactors
from longctx.search.population import Generation, fittest, seeded
from longctx.search.score_cache import ScoreCache

START_TOKENS = (0, 1, 2, 4, 8, 12, 16, 20, 24, 28, 32, 64, 128, 256)
_GRID = 100
_HEADROOM = 1.25
_ATTEMPTS = 50


def _genes(factors: RopeFactors) -> list[int]:
    """Hundredths, then the threshold. A list: DEAP swaps genes in place, which corrupts NumPy views."""
    return [*(round(factor * _GRID) for factor in factors.factors), factors.start_tokens]


def _candidate(genes: Sequence[int], scale: float) -> RopeFactors:
    return RopeFactors(tuple(gene / _GRID for gene in genes[:-1]), scale, genes[-1])


def _mutate(parent: RopeFactors, rate: float, top: int) -> list[int]:
    """A mutated factor is drawn between its neighbours, which keeps the order."""
    genes = _genes(parent)
    last = len(genes) - 2
    for index in range(last + 1):
        if random.random() < rate:
            genes[index] = random.randint(
                genes[index - 1] if index else _GRID, genes[index + 1] if index < last else top
            )
    if random.random() < rate:
        genes[-1] = random.choice(START_TOKENS)
    return genes


def _cross(parents: Sequence[RopeFactors]) -> list[int]:
    """Uniform crossover. A child whose factors fall is discarded."""
    for _ in range(_ATTEMPTS):
        genes, _ = tools.cxUniform(*map(_genes, tools.selRandom(parents, 2)), indpb=0.5)
        if all(low <= high for low, high in itertools.pairwise(genes[:-1])):
            return genes
    return _genes(parents[0])


def genetic(
    cache: ScoreCache,
    seeds: Sequence[RopeFactors],
    settings: SearchSettings,
    ratio: float,
    scale: float,
    seed: int,
) -> Iterator[Generation]:
    keep, mutations, crossovers = settings.brood
    top, seen = int(_HEADROOM * ratio * _GRID), set()

    def child(parents: Sequence[RopeFactors], cross: bool) -> RopeFactors:
        """A candidate not yet seen. Where crossover finds none, mutation takes over."""
        for attempt in range(2 * _ATTEMPTS):
            crossing = cross and attempt < _ATTEMPTS
            genes = _cross(parents) if crossing else _mutate(random.choice(parents), settings.mutation_rate, top)
            if (candidate := _candidate(genes, scale)) not in seen:
                break
        seen.add(candidate)
        return candidate

    parents = [
        _candidate([*(min(gene, top) for gene in _genes(each)[:-1]), each.start_tokens], scale) for each in seeds
    ]
    seen.update(parents)
    for generation in range(settings.generations + 1):
        kinds = (
            [False] * mutations + [True] * crossovers if generation else [False] * (settings.population - len(parents))
        )
        with seeded(seed, generation):
            population = parents + [child(parents, cross) for cross in kinds]
        losses = cache.losses(population, "fit", settings.windows)
        parents = fittest(population, losses, keep)
        yield Generation(parents[0], min(losses))
