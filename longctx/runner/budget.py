"""Divide `--minutes` among the phases. The gates are paid for first, and training gets what is left.

The plan is made of counts, not of deadlines, so a run that is stopped and resumed ends with the same weights.
"""

import bisect
import functools
import math
import time
from collections.abc import Sequence
from typing import Any

from longctx.config import tables
from longctx.config.stage import PRETRAIN
from longctx.config.suites import load_suite
from longctx.config.tables import Table
from longctx.errors import LongctxError
from longctx.phases.base import Base
from longctx.phases.context import StageContext
from longctx.phases.timing import Pace, measure_pace
from longctx.runner import costs
from longctx.runtime import console, processes

_SEARCH_SHARE = 0.02
_LAST_GATE_SHARE = 0.15
"""The last stage's suite has its full trials if they fit in this share of the budget, and otherwise half of them."""
_EARLIER_GATE_SHARE = 0.02
_RECOVERY_SHARE = 0.45
"""Of the training time."""
_FEWEST_STEPS, _MOST_STEPS = 3, 10**8


def _trains(ctx: StageContext) -> bool:
    return ctx.stage != PRETRAIN and getattr(ctx.settings, "finetune", True)


class _Schedule:
    def __init__(self, contexts: Sequence[StageContext], base: Base, pace: Pace, fixed: Table, minutes: float) -> None:
        self.contexts, self.base, self.pace = contexts, base, pace
        self.fixed = tables.flatten(fixed)
        self.seconds = 60 * minutes
        self.planned: dict[str, Any] = {}
        self.lines: list[tuple[str, float]] = []
        self.gate_seconds = 0.0

    def is_fixed(self, ctx: StageContext, key: str) -> bool:
        """The user set it, so it stays."""
        return f"{ctx.stage.kind}.{key}" in self.fixed or f"extend.at.{ctx.stage.target}.{key}" in self.fixed

    def choose(self, ctx: StageContext, key: str, value: Any) -> None:
        if not self.is_fixed(ctx, key):
            several = sum(each.stage.kind == ctx.stage.kind for each in self.contexts) > 1
            self.planned[f"extend.at.{ctx.stage.target}.{key}" if several else f"{ctx.stage.kind}.{key}"] = value

    def add_search(self, ctx: StageContext) -> None:
        settings = ctx.settings.search
        if settings.minutes:
            self.lines.append((f"{ctx.stage}: search, as set", 60 * settings.minutes))
            return
        fewest = settings.generations if self.is_fixed(ctx, "search.generations") else 0
        for generations in range(settings.generations, fewest - 1, -1):
            seconds = costs.search(ctx, self.pace, self.base, generations)
            if seconds <= _SEARCH_SHARE * self.seconds:
                break
        self.choose(ctx, "search.generations", generations)
        self.lines.append((f"{ctx.stage}: search, with generations after its seeds: {generations}", seconds))

    def add_gate(self, ctx: StageContext, window: int) -> None:
        gate = ctx.settings.gate
        usual = load_suite(gate.suite).trials_at(window)
        choices, share = [usual, math.ceil(usual / 2)], _LAST_GATE_SHARE
        if ctx is not self.contexts[-1]:
            # A few trials allow no miss and include the very start, so they would ask more than the whole suite does.
            fewer = range(choices[-1] - 1, 0, -1) if ctx.stage == PRETRAIN else [1]
            choices, share = [*choices, *fewer], _EARLIER_GATE_SHARE
        for trials in [gate.trials or usual] if self.is_fixed(ctx, "gate.trials") else choices:
            seconds = costs.suite(ctx, self.pace, window, trials)
            if seconds <= share * self.seconds:
                break
        seconds += costs.measurements(ctx, self.pace, self.base, window)
        self.choose(ctx, "gate.trials", trials)
        self.lines.append((f"{ctx.stage}: gate, with {gate.suite} trials: {trials}", seconds))
        self.gate_seconds += seconds

    def add_training(self, trained: Sequence[StageContext]) -> None:
        pace, samples = self.pace, trained[0].settings.train.distil
        self.lines.append(("Loading, saving and validating", sum(costs.around_training(w, pace) for w in trained)))
        if samples.sample_rows and samples.sample_share:
            self.lines.append(("The base writes text", pace.sample * min(samples.sample_tokens, self.base.window)))
        free = []
        for ctx in trained:
            train = ctx.settings.train
            if train.steps and self.is_fixed(ctx, "train.steps"):
                self.lines.append((f"{ctx.stage}: {train.steps} steps, as set", pace.training(train, train.steps)))
            else:
                free.append(ctx)
        left = self.seconds - sum(seconds for _, seconds in self.lines)
        if (short := sum(pace.training(ctx.settings.train, _FEWEST_STEPS) for ctx in free) - left) > 0:
            raise LongctxError(
                f"{self.seconds / 60:g} minutes cannot cover this run here: its gates alone take about "
                f"{self.gate_seconds / 60:.1f}, and all of it at least {(self.seconds + short) / 60:.1f}. "
                "Give more --minutes, or a shorter --target."
            )
        shares = [_RECOVERY_SHARE if ctx.stage.follows else 1 - _RECOVERY_SHARE for ctx in free]
        for ctx, share in zip(free, shares, strict=True):
            seconds = functools.partial(pace.training, ctx.settings.train)
            count = bisect.bisect_right(range(2, _MOST_STEPS), left * share / sum(shares), key=seconds) + 1
            for key, value in (("steps", count), ("validate_every", count), ("patience", None)):
                self.choose(ctx, f"train.{key}", value)
            self.lines.append((f"{ctx.stage}: {count} steps", seconds(count)))

    def fill(self, spent: float) -> tuple[dict[str, Any], list[tuple[str, float]]]:
        self.lines.append(("Preparing and timing", spent))
        window = self.base.window
        for ctx in self.contexts:
            window = max(window, ctx.stage.target)
            if ctx.stage.target and ctx.settings.search.space != "YaRN":
                self.add_search(ctx)
            self.add_gate(ctx, window)
        self.add_training(list(filter(_trains, self.contexts)))
        return self.planned, self.lines


def divide(contexts: Sequence[StageContext], base: Base, fixed: Table, started: float) -> dict[str, Any]:
    """The settings that fill the budget. Those in `fixed` are left as they are."""
    recipe, trained = contexts[0].recipe, list(filter(_trains, contexts))
    assert recipe.minutes is not None
    if recipe.model.pretrains or not trained or any(ctx.settings.train.objective != "distil" for ctx in trained):
        raise LongctxError(
            "--minutes can plan only the distil recipe's training, on a pretrained --model. With other recipes and for "
            "chat tuning, set the steps yourself; a search alone takes extend.search.minutes."
        )
    console.say("Timing this machine")
    pace = measure_pace(trained[0], base, max(ctx.stage.target for ctx in contexts))
    schedule = _Schedule(contexts, base, pace, fixed, recipe.minutes)
    planned, lines = processes.on_main(lambda: schedule.fill(time.monotonic() - started))
    console.say(f"The plan for {recipe.minutes:g} minutes:")
    console.say("\n".join(f"{seconds / 60:7.1f}  {name}" for name, seconds in lines))
    return planned
