"""Divide `--minutes` among the phases. The gates are paid for first, and training gets what is left.

A plan is made of counts, not of deadlines, so a run that is stopped and resumed ends with the same weights.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from longctx.config.schema import Recipe
from longctx.config.stage import PRETRAIN, Stage
from longctx.config.suites import load_suite
from longctx.config.tables import Table
from longctx.errors import LongctxError
from longctx.plan.costs import Costs

_SEARCH_SHARE, _ADAPTED_SEARCH_SHARE = 0.02, 0.15
_RECOVERY_SHARE = 0.45
"""This share of the training time goes to `recover`, or more if it needs that for enough rows."""
_FEWEST_STEPS, _MOST_STEPS = 3, 10**8
_ENOUGH_ROWS = 200
"""For one stage. SmolLM-135M passes its gates after so many steps of one row, and drifts too far after half as many."""
_ROWS_FOR_RETRIEVAL = 45
"""It passes `extend`'s gate after so many. Only what an `extend` has beyond these can go to `recover`."""


def distils(stage: Stage, recipe: Recipe) -> bool:
    return stage.trains(recipe) and stage.settings(recipe).train.objective == "distil"


def refuse_unplannable(recipe: Recipe, stages: Collection[Stage]) -> None:
    trained = [stage for stage in stages if stage.trains(recipe)]
    if recipe.model.pretrains or not all(distils(stage, recipe) for stage in trained):
        raise LongctxError(
            "--minutes can plan only the distil recipe's training, on a pretrained --model. With other recipes and for "
            "chat tuning, set the steps yourself; a search alone takes extend.search.minutes."
        )


def _recovery_first(
    seconds: Mapping[Stage, float], enough: Mapping[Stage, float], least: Mapping[Stage, float]
) -> dict[Stage, float]:
    """A model finds a key after few steps, and wins back short inputs after many. So `extend` spares what it can."""
    given = dict(seconds)
    for taker, giver in itertools.permutations(given, 2):
        if taker.follows and not giver.follows:
            moved = max(0, min(enough[taker] - given[taker], given[giver] - least[giver]))
            given[taker] += moved
            given[giver] -= moved
    return given


@dataclass
class Schedule:
    recipe: Recipe
    windows: Mapping[Stage, int]
    """The stages to plan, in order, and the window that each will have."""
    costs: Costs
    typed: Collection[str]
    """The keys that the user set. They stay as they are."""
    keys: dict[Stage, Table] = field(default_factory=dict)
    lines: list[tuple[str, float]] = field(default_factory=list)
    lacking: float = 0
    """The seconds more that would give every stage enough steps."""

    def _is_typed(self, stage: Stage, key: str) -> bool:
        return not set(stage.spellings(key)).isdisjoint(self.typed)

    def _choose(self, stage: Stage, key: str, value: Any) -> None:
        if not self._is_typed(stage, key):
            self.keys[stage][key] = value

    def _add_search(self, stage: Stage, seconds: float) -> None:
        settings, train = stage.settings(self.recipe).search, stage.settings(self.recipe).train
        if settings.minutes:
            self.lines.append((f"{stage}: search, as set", 60 * settings.minutes))
            return
        fewest = settings.generations if self._is_typed(stage, "search.generations") else 0
        for generations in range(settings.generations, fewest - 1, -1):
            cost = self.costs.search(settings.model_copy(update={"generations": generations}), stage.target, train)
            if cost <= (_ADAPTED_SEARCH_SHARE if settings.adaptation_steps else _SEARCH_SHARE) * seconds:
                break
        self._choose(stage, "search.generations", generations)
        self.lines.append((f"{stage}: search, with generations after its seeds: {generations}", cost))

    def _add_gate(self, stage: Stage) -> float:
        """A budget never makes a gate smaller."""
        gate, window = stage.settings(self.recipe).gate, self.windows[stage]
        if gate.deferred:
            return 0
        trials, cost = gate.trials or load_suite(gate.suite).trials_at(window), self.costs.gate(gate, window)
        self.lines.append((f"{stage.label(pretrains=False)}: gate, with {gate.suite} trials: {trials}", cost))
        return cost

    def _add_training(self, seconds: float, gates: float) -> None:
        trained = {stage: stage.settings(self.recipe).train for stage in self.windows if stage.trains(self.recipe)}
        cost = {
            s: functools.partial(self.costs.training, train, target=self.windows[s]) for s, train in trained.items()
        }
        self.lines.append(("Loading, saving and validating", sum(map(self.costs.around_training, trained.values()))))
        if PRETRAIN in self.windows and trained:
            self.lines.append(("The base writes text", self.costs.own_text(trained[min(trained)])))
        free = [stage for stage, train in trained.items() if not (train.steps and self._is_typed(stage, "train.steps"))]
        for stage in sorted(set(trained) - set(free)):
            self.lines.append((f"{stage}: {trained[stage].steps} steps, as set", cost[stage](trained[stage].steps)))
        left = seconds - sum(each for _, each in self.lines)
        if (short := sum(cost[stage](_FEWEST_STEPS) for stage in free) - left) > 0:
            raise LongctxError(
                f"{seconds / 60:g} minutes cannot cover this run here: its gates alone take about {gates / 60:.1f}, "
                f"and all of it at least {(seconds + short) / 60:.1f}. Give more --minutes, or a shorter --target."
            )
        enough, least = (
            {stage: cost[stage](math.ceil(rows / trained[stage].batch_rows)) for stage in free}
            for rows in (_ENOUGH_ROWS, _ROWS_FOR_RETRIEVAL)
        )
        weights = {stage: _RECOVERY_SHARE if stage.follows else 1 - _RECOVERY_SHARE for stage in free}
        shares = {stage: weight / sum(weights.values()) for stage, weight in weights.items()}
        self.lacking = max([0, *(enough[stage] / shares[stage] - left for stage in free)])
        given = _recovery_first({stage: left * share for stage, share in shares.items()}, enough, least)
        for stage in free:
            count = bisect.bisect_right(range(2, _MOST_STEPS), given[stage], key=cost[stage]) + 1
            for key, value in (("steps", count), ("validate_every", count), ("patience", None)):
                self._choose(stage, f"train.{key}", value)
            self.lines.append((f"{stage}: {count} steps", cost[stage](count)))

    def fill(self) -> dict[Stage, Table]:
        """Each stage's plan: the budget and the window that it is for, and its settings."""
        assert self.recipe.minutes is not None
        seconds, gates = 60 * self.recipe.minutes, 0.0
        self.lines.append(("Preparing and timing", self.costs.pace.setup))
        for stage in self.windows:
            self.keys[stage] = {}
            if stage.target and stage.settings(self.recipe).search.space != "YaRN":
                self._add_search(stage, seconds)
            gates += self._add_gate(stage)
        self._add_training(seconds, gates)
        return {
            stage: {"minutes": self.recipe.minutes, "window": self.windows[stage], "keys": keys}
            for stage, keys in self.keys.items()
        }

    def describe(self) -> list[str]:
        assert self.recipe.minutes is not None
        rows = [f"{seconds / 60:7.1f}  {name}" for name, seconds in self.lines]
        if self.lacking:
            advised = math.ceil((self.recipe.minutes + self.lacking / 60) / (1 - _SEARCH_SHARE))
            rows.append(f"With so few steps a gate may well fail. On this machine, --minutes {advised} is safer.")
        return [f"The plan for {self.recipe.minutes:g} minutes:", *rows]
