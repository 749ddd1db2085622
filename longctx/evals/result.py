"""What every measurement gives. Gates, `eval`, `compare`, the report and the model card all read this."""

from dataclasses import dataclass, field
from typing import Any

from longctx.store.figures import Figure

QUARTERS = 4
"""Results by depth are given for each quarter of the text, first to last."""


@dataclass(frozen=True)
class Result:
    name: str
    results: list[dict[str, Any]]
    """The numbers, for programs."""
    figures: list[Figure]
    failures: list[str]
    notes: list[str] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)


def quarter(depth: float) -> int:
    return min(int(depth * QUARTERS), QUARTERS - 1)


def right_by_depth(trials: list[dict[str, Any]]) -> list[list[int]]:
    """Right answers and trials in each quarter."""
    quarters = [[trial["correct"] for trial in trials if quarter(trial["depth"]) == at] for at in range(QUARTERS)]
    return [[sum(each), len(each)] for each in quarters]
