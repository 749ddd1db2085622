"""Divide `--minutes` among the phases. The gates are paid for first, and training gets what is left."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from longctx.config import tables
from longctx.config.stage import PRETRAIN
from longctx.config.suites import load_suite
from longctx.config.tables import Table
from longctx.data import prompts
from longctx.errors import LongctxError
from longctx.evals import drift, reading
from longctx.phases.base import Base
from longctx.phases.timing import Pace, measure_pace
from longctx.phases.workspace import Workspace
from longctx.runtime import console, processes

SEARCH_SHARE = 0.02
_LAST_GATE_SHARE = 0.15
"""The last stage's suite has its full trials if they fit in this share of the budget, and otherwise half of them."""
_EARLIER_GATE_SHARE = 0.02
_LAST_STAGE_SHARE = 0.3
"""Of the training time."""
_FEWEST_STEPS = 3
_ANSWER_TOKENS = 10
_LOADS_A_STAGE = 8
"""Loading, saving and checking weights, in units of one load."""


def _suite_seconds(work: Workspace, pace: Pace, window: int, trials: int) -> float:
    """In filler, a trial shares its start with the one before it, up to that one's needle."""
    gate = work.settings.gate
    shared = np.append(0, np.linspace(0, 1, trials)[:-1]) * (gate.haystack == "filler")
    lengths = [window, *(length for length in gate.lengths if length < window)]
    rounds = [pace.prefill(n, n * at) + _ANSWER_TOKENS * pace.decode for n in lengths for at in shared]
    control = load_suite(gate.suite).control_trials * (pace.prefill(min(window, 512)) + _ANSWER_TOKENS * pace.decode)
    return max(max(rounds), (sum(rounds) + control) / processes.count())


def _measurement_seconds(work: Workspace, pace: Pace, base: Base, window: int) -> float:
    gate, seconds = work.settings.gate, 0.0
    texts = max(gate.recall.texts * gate.recall.enabled, gate.far_loss.texts * gate.far_loss.enabled)
    questions = reading.FACTS * (_ANSWER_TOKENS * pace.decode + pace.prefill(window, window - 30))
    near = pace.prefill(base.window) + 512 * pace.head
    seconds += math.ceil(texts / processes.count()) * (pace.prefill(window) + 2 * near + 1.5 * questions)
    if gate.drift.enabled:
        length = min(gate.drift.length, base.window)
        seconds += 2 * 3 * gate.drift.windows * (pace.prefill(length) + length * pace.head)
        if base.tokenizer.chat_template:
            rows = len(prompts.HELD_OUT)
            seconds += 2 * drift.CHAT_TOKENS * (0.6 * pace.sample + rows * (pace.per_token + pace.head))
    return seconds


def _prefix(work: Workspace, works: Sequence[Workspace]) -> str:
    several = sum(each.stage.kind == work.stage.kind for each in works) > 1
    return f"extend.at.{work.stage.target}" if several else work.stage.kind


def _trials(work: Workspace, pace: Pace, window: int, budget: float, is_last: bool) -> int:
    usual = load_suite(work.settings.gate.suite).trials_at(window)
    fewest, share = (math.ceil(usual / 2), _LAST_GATE_SHARE) if is_last else (1, _EARLIER_GATE_SHARE)
    choices = (usual,) if is_last else range(usual, 0, -1)
    return next((n for n in choices if _suite_seconds(work, pace, window, n) <= share * budget), fewest)


def share_out(
    works: Sequence[Workspace], base: Base, pace: Pace, fixed: Table, spent: float
) -> tuple[dict[str, Any], list[str]]:
    """The settings that fill the budget, and the plan in words. What is in `fixed` was set by the user, and stays."""
    recipe, given = works[0].recipe, tables.flatten(fixed)
    assert recipe.minutes is not None
    budget, window = 60 * recipe.minutes, base.window
    planned: dict[str, Any] = {}
    costs: dict[str, float] = {"Preparing and timing": spent}
    free: list[tuple[Workspace, str]] = []
    trained = check(works)
    for work in works:
        prefix, settings, window = _prefix(work, works), work.settings, max(window, work.stage.target)

        def is_given(key: str, work: Workspace = work) -> bool:
            return f"{work.stage.kind}.{key}" in given or f"extend.at.{work.stage.target}.{key}" in given

        if work.stage.target and settings.search.space != "YaRN":
            minutes = settings.search.minutes if is_given("search.minutes") else round(SEARCH_SHARE * recipe.minutes, 3)
            planned[f"{prefix}.search.minutes"] = minutes
            costs[f"{work.stage}: search"] = 60 * (minutes or 0)
        if any(work is each for each in trained):
            overhead = (
                _LOADS_A_STAGE * pace.load
                + 2 * pace.teacher
                + settings.train.validation_rows * (pace.teacher + (pace.transfer + pace.drill) / 2)
            )
            costs["Loading, saving and validating"] = costs.get("Loading, saving and validating", 0) + overhead
            if is_given("train.steps"):
                costs[f"{work.stage}: {settings.train.steps} steps, as set"] = settings.train.steps * pace.step(
                    settings.train
                )
            else:
                free.append((work, prefix))
        trials = settings.gate.trials if is_given("gate.trials") else None
        trials = trials or _trials(work, pace, window, budget, work is works[-1])
        planned[f"{prefix}.gate.trials"] = trials
        seconds = _suite_seconds(work, pace, window, trials) + _measurement_seconds(work, pace, base, window)
        costs[f"{work.stage}: gate, with {settings.gate.suite} trials: {trials}"] = seconds
    if trained and (samples := trained[0].settings.train.distil).sample_rows and samples.sample_share:
        costs["The base writes training text"] = pace.sample * min(samples.sample_tokens, base.window)
    left = budget - sum(costs.values())
    least = _FEWEST_STEPS * sum(pace.step(work.settings.train) for work, _ in free)
    if left < least:
        needed = (budget - left + least) / 60
        gates = sum(seconds for name, seconds in costs.items() if ": gate" in name) / 60
        raise LongctxError(
            f"{recipe.minutes:g} minutes cannot cover this run here: its gates alone take about {gates:.1f}, "
            f"and with next to no training it needs {needed:.1f}. Give more --minutes, or a shorter --target."
        )
    weights = [_LAST_STAGE_SHARE if work.stage.follows else 1 - _LAST_STAGE_SHARE for work, _ in free]
    for (work, prefix), weight in zip(free, weights, strict=True):
        step = pace.step(work.settings.train)
        count = max(1, round(left * weight / sum(weights) / step))
        schedule = {"steps": count, "patience": None, "validate_every": count}
        planned |= {f"{prefix}.train.{key}": value for key, value in schedule.items()}
        costs[f"{work.stage}: {count} steps"] = count * step
    return planned, [f"{seconds / 60:7.1f}  {name}" for name, seconds in costs.items()]


def check(works: Sequence[Workspace]) -> list[Workspace]:
    """The stages that distil. A budget can be divided only if they are all that train."""
    trained = [work for work in works if work.stage != PRETRAIN and getattr(work.settings, "finetune", True)]
    if works[0].recipe.model.pretrains or not trained or any(w.settings.train.objective != "distil" for w in trained):
        raise LongctxError(
            "--minutes can plan only the distil recipe's training, on a pretrained --model. With other recipes and for "
            "chat tuning, set the steps yourself; a search alone takes extend.search.minutes."
        )
    return trained


def divide(works: Sequence[Workspace], base: Base, window: int, fixed: Table, started: float) -> dict[str, Any]:
    first = check(works)[0]
    console.say("Timing this machine")
    pace = processes.gather(measure_pace(first, base, window))[0]
    planned, lines = processes.on_main(lambda: share_out(works, base, pace, fixed, time.monotonic() - started))
    console.say("\n".join([f"The plan for {first.recipe.minutes:g} minutes:", *lines]))
    return planned
