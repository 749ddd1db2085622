"""A pattern search over YaRN's own parameters: its factor, where its ramp lies, and its attention scale."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from longctx.config.sections.search import SearchSettings
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import Geometry
from longctx.rope.portable import portable_factors, portable_start
from longctx.search.population import Generation
from longctx.search.score_cache import ScoreCache

_FIRST_STEPS = (1.3, 1.5, 1.06)
"""What a move multiplies the factor, the original length and the scale by."""
_SHRINKINGS = 3


@dataclass(frozen=True)
class PortableSpace:
    geometry: Geometry
    target: int
    settings: SearchSettings

    def point(self, factor: float, original: float, scale: float) -> RopeFactors | None:
        """vLLM serves up to `factor` times `original`, so that must reach the target."""
        least, first = portable_start(self.geometry, self.target).portable or (0, 0)
        covers = self.settings.cover_slow_pairs or self.settings.space == "ramp"
        if (covers and (factor < least or original > first)) or factor <= 1:
            return None
        if original and not self.target / factor <= round(original) + 1e-6 < self.target:
            return None
        return portable_factors(
            self.geometry, factor, round(original), self.settings.attention_scale or round(scale, 5)
        )

    @property
    def start(self) -> RopeFactors:
        usual = portable_start(self.geometry, self.target)
        factor, original = usual.portable or (0, 0)
        return self.point(factor, original, usual.attention_scale) or usual

    def around(self, centre: RopeFactors, size: float) -> list[RopeFactors]:
        values = (*(centre.portable or (0, 0)), centre.attention_scale)
        moves = itertools.product(range(len(values)), (size, -size))
        found = (
            self.point(*(v * _FIRST_STEPS[at] ** (by * (at == moved)) for at, v in enumerate(values)))
            for moved, by in moves
        )
        return [each for each in dict.fromkeys([centre, *found]) if each]


def portable(cache: ScoreCache, space: PortableSpace) -> Iterator[Generation]:
    best, shrunk, windows = space.start, 0, space.settings.windows
    for generation in range(space.settings.generations + 1):
        candidates = space.around(best, 0.5**shrunk) if generation else [best]
        losses = cache.losses(candidates, "fit", windows)
        leader = candidates[losses.index(min(losses))]
        shrunk += bool(generation) and leader == best
        best = leader
        yield Generation(best, cache.losses([best], "validate", windows)[0])
        if shrunk == _SHRINKINGS:
            return
