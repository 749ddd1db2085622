"""A stage's `search` table."""

from typing import Annotated, Literal

from pydantic import Field

from longctx.config.sections.base import Positive, Weight, Whole
from longctx.config.sections.windows import WindowSettings

_MEMETIC_ONLY = ("elites", "gradient_steps", "step_size", "calm_above", "polish_steps", "racing", "patience")
_FROZEN_ONLY = ("fitness", "rows", "positions", "elites", "gradient_steps", "polish_steps", "confirm", "report_windows")


class SearchSettings(WindowSettings):
    strategy: Literal["memetic", "genetic"] = "memetic"
    """`genetic` is LongRoPE as published. `memetic` adds gradient steps, racing and early stopping."""
    space: Literal["free", "ramp", "YaRN"] = "free"
    """`ramp` keeps near the shape that `distil` trains best from. `YaRN` takes those factors, with no search."""
    portable: bool = False
    """Search only YaRN's own parameters, which every engine can express. The export is then a stock `yarn` config."""
    fitness: Literal["perplexity", "needle", "both"] = "perplexity"
    """The loss on text, on a planted passkey's answer, or both."""
    needle_weight: Weight = 1.0
    """The weight of the answer's loss under `both`."""
    adaptation_steps: Annotated[int, Field(ge=0, le=10_000)] = 0
    """If not 0, a `memetic` race scores each candidate after this many `distil` steps a window, over all factors."""
    windows: Positive = 5
    """Windows that score a `genetic` candidate, or the survivors of a `memetic` race."""
    rows: Positive = 1
    """Sequences in each fitted window."""
    positions: Positive | None = None
    """Score this many evenly spread tokens of a fitted window. Unset scores them all."""
    generations: Whole = 40
    """The most generations after the first population."""
    population: Annotated[int, Field(ge=3)] = 64
    """The first `genetic` population."""
    parents: Annotated[int, Field(ge=2)] | None = None
    """Candidates that survive a generation. Unset is 32 for `genetic` and 4 for `memetic`."""
    mutations: Whole | None = None
    """Children by mutation in a generation. Unset is 16 or 2."""
    crossovers: Whole | None = None
    """Children by crossover in a generation. Unset is 16 or 1."""
    mutation_rate: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The chance that a gene mutates."""
    elites: Positive = 1
    """`memetic` candidates that take gradient steps in a generation."""
    gradient_steps: Whole = 10
    """Steps that each of them takes. With 0 the search is evolution alone."""
    step_size: Annotated[float, Field(gt=0)] = 0.1
    """The first step's size in log-factor."""
    calm_above: Annotated[float, Field(ge=1)] | None = None
    """A pair whose gradient is over this many times the median pair's takes steps that are shorter in proportion."""
    cover_slow_pairs: bool = False
    """Keep a `memetic` factor at the target's ratio or above if its pair makes under one turn in the base's window."""
    polish_steps: Whole | None = None
    """`memetic` steps at true length after a search on skips. Unset takes up to 30 within `minutes`, else none."""
    racing: bool = True
    """Drop the worse half of the `memetic` candidates each time the windows seen double."""
    patience: Positive = 3
    """`memetic` stops after this many generations without a better validation loss."""
    attention_scale: Annotated[float, Field(gt=0)] | None = None
    """Fix the attention scale. Unset, `memetic` searches it and `genetic` takes the published formula."""
    minutes: Annotated[float, Field(gt=0)] | None = None
    """A budget in wall time, from reading the text to the final comparison."""
    init_factors: str | None = None
    """One more seed: a one-column CSV, a `longrope` config, or a search's `best-factors.json`."""
    confirm: bool = True
    """Choose and report on true-length windows where the held-out text fills them."""
    select_windows: Positive = 2
    """Validation windows, never fitted, on which the winner is chosen."""
    report_windows: Whole = 3
    """Test windows on which the winner and the closed forms are reported."""
    confirm_positions: Positive = 2048
    """Tokens scored in each of those windows."""

    @property
    def brood(self) -> tuple[int, int, int]:
        """Parents, mutations and crossovers. Gradient steps need far fewer than the published search."""
        given = (self.parents, self.mutations, self.crossovers)
        usual = (32, 16, 16) if self.strategy == "genetic" else (4, 2, 1)
        parents, mutations, crossovers = (u if g is None else g for g, u in zip(given, usual, strict=True))
        return parents, mutations, crossovers

    @property
    def descent_steps(self) -> int:
        """Each gradient step would need an adaptation of its own, so an adapted search takes none."""
        return 0 if self.adaptation_steps else self.gradient_steps

    def idle(self, key: str) -> str | None:
        if self.space == "YaRN" and key not in ("space", "portable"):
            return "search.space is YaRN"
        if self.adaptation_steps and key in _FROZEN_ONLY:
            return "search.adaptation_steps is set"
        other = _MEMETIC_ONLY if self.strategy == "genetic" else ("population",)
        return f"the search's strategy is {self.strategy}" if key in other else None
