"""Evolution in which the elites also follow the gradient, and candidates race on shared windows."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from deap import tools

from longctx.config.sections.search import SearchSettings
from longctx.rope.factors import RopeFactors
from longctx.search.population import Generation, fittest, seeded
from longctx.search.score_cache import OutOfTime, ScoreCache, ScoreRequest, WindowSet

_HEADROOM = 4
_SCALE_STEP = 0.3
"""The loss is far more sensitive to the attention scale than to one factor, so its steps are smaller."""
_STEP_DECAY = 0.7
_MOMENTUM, _SQUARES = 0.6, 0.95
_IMPROVEMENT = 2e-4


def _genes(factors: RopeFactors) -> np.ndarray:
    return np.log([*factors.factors, factors.attention_scale])


@dataclass(frozen=True)
class Bounds:
    ratio: float
    """The target over the base's window, which sets the highest factor."""
    floors: Sequence[float] = (1,)
    """The least factor of each pair, or of all."""
    ceilings: Sequence[float] = (math.inf,)

    def held(self, factors: RopeFactors) -> RopeFactors:
        return replace(factors, factors=tuple(np.clip(factors.factors, self.floors, self.ceilings)), portable=None)


class _Memetic:
    def __init__(self, cache: ScoreCache, settings: SearchSettings, bounds: Bounds) -> None:
        self.score_cache, self.settings, self.bounds = cache, settings, bounds
        self.gradients_fit = True
        self.walkers: list[RopeFactors] = []
        """Where the elites' gradient steps have got to, in case time runs out among them."""
        self._steps = 0
        self._squares: np.ndarray | float = 0.0

    def candidate(self, genes: Sequence[float] | np.ndarray) -> RopeFactors:
        scale = self.settings.attention_scale or math.exp(genes[-1])
        return self.bounds.held(RopeFactors.nearest(genes[:-1], scale, _HEADROOM * self.bounds.ratio))

    def race(self, candidates: Sequence[RopeFactors]) -> list[RopeFactors]:
        """Everyone sees one window, and the better half sees twice as many. Returns all of them, best first."""
        running, dropped = list(dict.fromkeys(candidates)), list[RopeFactors]()
        windows = 1 if self.settings.racing else self.settings.windows
        while True:
            running = fittest(running, self.score_cache.losses(running, "fit", windows), len(running))
            if windows >= self.settings.windows or len(running) == 1:
                return running + dropped
            survivors = max(2, math.ceil(len(running) / 2))
            running, dropped = running[:survivors], running[survivors:] + dropped
            windows = min(2 * windows, self.settings.windows)

    def descend(
        self, elites: Sequence[RopeFactors], size: float, steps: int, pool: WindowSet = "fit"
    ) -> list[RopeFactors]:
        """Projected Adam, on a new window each step. Averaging the later steps removes most of their noise."""
        paths, momentum = [[_genes(elite)] for elite in elites], np.zeros((len(elites), 1))
        sizes = size * np.append(np.ones(len(elites[0].factors)), _SCALE_STEP)
        for step in range(1, steps + 1):
            window = self.settings.windows + self._steps
            results = self.score_cache.run(
                [ScoreRequest(self.candidate(path[-1]), pool, window, gradient=True) for path in paths]
            )
            if not all(results):
                self.gradients_fit = False
                break
            gradients = np.nan_to_num(np.array(results)[:, 1:], nan=0, posinf=0, neginf=0)
            self._steps += 1
            momentum = _MOMENTUM * momentum + (1 - _MOMENTUM) * gradients
            self._squares = _SQUARES * self._squares + (1 - _SQUARES) * (gradients**2).mean(0)
            spread = np.sqrt(self._squares / (1 - _SQUARES**self._steps))
            # The floor keeps pairs that hardly matter from wandering as fast as those that do.
            moves = sizes * momentum / (1 - _MOMENTUM**step) / (spread + 0.1 * np.median(spread) + 1e-12)
            if self.settings.calm_above:
                # A fast pair's gradient is huge and nearly all noise, and a full step there wrecks local attention.
                limit = self.settings.calm_above * np.median(spread[:-1]) + 1e-12
                moves[:, :-1] *= limit / np.maximum(spread[:-1], limit)
            for path, move in zip(paths, moves, strict=True):
                path.append(_genes(self.candidate(path[-1] - move)))
            self.walkers = [self.candidate(np.mean(path[-max(1, len(path) // 3) :], axis=0)) for path in paths]
        return self.walkers

    def breed(self, parents: Sequence[RopeFactors], size: float) -> list[RopeFactors]:
        _, mutations, crossovers = self.settings.brood
        sigma = [2 * size] * len(parents[0].factors) + [2 * size * _SCALE_STEP]
        best = _genes(parents[0]).tolist()
        children = [tools.mutGaussian(best.copy(), 0, sigma, self.settings.mutation_rate)[0] for _ in range(mutations)]
        for _ in range(crossovers):
            children.append(tools.cxBlend(best.copy(), _genes(random.choice(parents[1:] or parents)).tolist(), 0.2)[0])
        return [self.candidate(genes) for genes in children]


def memetic(
    cache: ScoreCache, seeds: Sequence[RopeFactors], settings: SearchSettings, bounds: Bounds, seed: int
) -> Iterator[Generation]:
    search = _Memetic(cache, settings, bounds)
    # No serving engine can express a start-token threshold.
    population = [
        replace(bounds.held(s), start_tokens=0, attention_scale=settings.attention_scale or s.attention_scale)
        for s in seeds
    ]
    lowest, stale = math.inf, 0
    for generation in range(settings.generations + 1):
        note, search.walkers = "", []
        try:
            if generation:
                size = settings.step_size * _STEP_DECAY ** min(generation - 1, 5)
                if settings.descent_steps and search.gradients_fit:
                    population = (
                        search.descend(population[: settings.elites], size, settings.gradient_steps) + population
                    )
                    note = "" if search.gradients_fit else "Gradients do not fit in memory, so evolution goes on alone."
                with seeded(seed, generation):
                    population += search.breed(population, size)
            population = search.race(population)[: settings.brood[0]]
            (loss,) = cache.losses(population[:1], "validate", settings.windows)
        except OutOfTime:
            yield from (Generation(walker, math.nan) for walker in search.walkers[:1])
            raise
        yield Generation(population[0], loss, note)
        stale = 0 if loss < lowest - _IMPROVEMENT else stale + 1
        lowest = min(lowest, loss)
        if stale >= settings.patience:
            return


def descended(
    cache: ScoreCache,
    start: RopeFactors,
    settings: SearchSettings,
    bounds: Bounds,
    pool: WindowSet,
    steps: int,
    size: float,
) -> list[RopeFactors]:
    """Where gradient steps alone lead from `start`. Empty if not one step fits in time or memory."""
    search = _Memetic(cache, settings, bounds)
    with suppress(OutOfTime):
        search.descend([start], size * settings.step_size, steps, pool)
    return search.walkers
