"""The measurements that compare a model with its base. Each is named after its table in a stage's `gate`."""

from collections.abc import Callable

from longctx.config.sections.gate import GateSettings
from longctx.evals import context, drift, far_loss, questions, recall
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.result import Result

MEASUREMENTS: dict[str, Callable[[EvalModel, EvalContext, GateSettings, int], Result]] = {
    "context": context.measure,
    "questions": questions.measure,
    "recall": recall.measure,
    "far_loss": far_loss.measure,
    "drift": drift.measure,
}
"""Each takes the model, the context, the gate's settings and the length under test."""


def enabled(gate: GateSettings) -> list[str]:
    return [name for name in MEASUREMENTS if getattr(gate, name).enabled]
