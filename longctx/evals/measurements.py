"""The measurements that compare a model with its base. Each is named after its table in a stage's `gate`."""

from collections.abc import Callable
from typing import Any

from longctx.config.sections.gate import GateSettings
from longctx.evals import drift, far_loss, recall
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.result import Result

Measurement = Callable[[EvalModel, EvalContext, Any, int], Result]
"""From a subject, a bench, its own settings and the length under test."""

MEASUREMENTS: dict[str, Measurement] = {"recall": recall.measure, "far_loss": far_loss.measure, "drift": drift.measure}


def enabled(gate: GateSettings) -> list[str]:
    return [name for name in MEASUREMENTS if getattr(gate, name).enabled]


def measure(name: str, subject: EvalModel, ctx: EvalContext, gate: GateSettings, length: int) -> Result:
    return MEASUREMENTS[name](subject, ctx, getattr(gate, name), length)
