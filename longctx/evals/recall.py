"""Recall: eight named numbers in real text, each asked for on its own, against the base in its own window."""

from typing import Any

from longctx.config.sections.gate import RecallSettings
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.reading import readings
from longctx.evals.result import Figure, Result, between
from longctx.evals.retrieval import tally_row

_QUARTERS = 4


def _trials(subject: EvalModel, ctx: EvalContext, length: int, texts: int) -> list[dict[str, Any]]:
    return [trial for reading in readings(subject, ctx, length, texts) for trial in reading["trials"]]


def measure(subject: EvalModel, ctx: EvalContext, settings: RecallSettings, length: int) -> Result:
    trials = _trials(subject, ctx, length, settings.texts)
    row = tally_row(length, trials)
    base = tally_row(ctx.base.window, _trials(ctx.base, ctx, ctx.base.window, settings.texts))
    quarters = [[t["correct"] for t in trials if int(t["depth"] * _QUARTERS) == at] for at in range(_QUARTERS)]
    row |= {"by_depth": [[sum(each), len(each)] for each in quarters], "base": base}
    score, usual = (f"{each['correct']}/{each['trials']}" for each in (row, base))
    figures = [
        Figure(f"Recall at {length:,}", score, between(row["interval"], ".0%")),
        Figure(f"  by quarter of {length:,}, first to last", " ".join(f"{a}/{b}" for a, b in row["by_depth"])),
    ]
    failures = []
    if row["correct"] < settings.min_ratio * base["correct"]:
        failures.append(f"recall at {length:,} tokens is {score}, and the base has {usual} in its own window")
    note = f"The base recalls {usual} in its own window of {ctx.base.window:,}"
    note += "." if base["correct"] else ", so recall cannot fail against it."
    return Result("recall", [row], figures, failures, [note], trials)
