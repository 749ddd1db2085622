"""Recall: named numbers in real text, each asked for on its own, against the base in its own window."""

import math
from typing import Any

from longctx.config.sections.gate import GateSettings
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.passes import passes, sets_by_document
from longctx.evals.result import Result, right_by_depth
from longctx.evals.retrieval import tally_row
from longctx.store.figures import Figure, between, by_quarter, score


def fewest_right(base_right: int, trials: int, min_ratio: float, margin: float) -> int:
    return max(0, math.ceil(min_ratio * base_right - margin * trials - 1e-9))


def measure(
    model: EvalModel, ctx: EvalContext, gate: GateSettings, length: int, mixed: list[dict[str, Any]] | None = None
) -> Result:
    """`mixed` is the model's trials, if a mixed haystack has given them."""
    settings, lengths = gate.recall, (length, ctx.base.window)
    sets = min(sets_by_document(settings.texts, at, ctx.base.window, len(ctx.text))[-1].stop for at in lengths)

    def trials_of(asked: EvalModel, at: int) -> list[dict[str, Any]]:
        return [trial for each in passes(asked, ctx, at, sets, settings.facts) for trial in each["trials"]]

    trials, base_trials = mixed or trials_of(model, length), trials_of(ctx.base, ctx.base.window)
    base: dict[str, Any] = tally_row(ctx.base.window, base_trials) | {"by_depth": right_by_depth(base_trials)}
    row: dict[str, Any] = tally_row(length, trials) | {"by_depth": right_by_depth(trials), "base": base}
    needed = fewest_right(base["correct"], len(trials), settings.min_ratio, settings.margin)
    passed = row["correct"] >= needed
    interval = between(row["interval"], ".0%")
    figures = [
        Figure(f"Recall at {length:,}", score(row), interval, score(base), f"{needed} or more", passed),
        Figure(f"  by quarter of {length:,}, first to last", by_quarter(row), base=by_quarter(base)),
    ]
    failure = f"recall at {length:,} tokens is {score(row)}, and the base has {score(base)} in its own window"
    note = f"The base recalls only {score(base)} in its own window, so recall cannot fail against it."
    short = f"{ctx.text.name} is long enough for only {sets} of recall's {settings.texts} sets of facts."
    notes = [note] * (not needed) + [short] * (sets < settings.texts)
    return Result("recall", [row], figures, [failure] * (not passed), notes, trials)
