"""What the report knows about a stage. Any part is missing until the stage gets that far."""

from dataclasses import dataclass, field
from typing import Any

from longctx.store.verdict import Verdict


@dataclass(frozen=True)
class StageRecord:
    name: str
    """As people are shown it."""
    state: str
    verdict: Verdict | None = None
    search: dict[str, Any] | None = None
    metrics: list[dict[str, Any]] = field(default_factory=list)

    def series(self, phase: str, key: str, by: str = "step") -> tuple[list[float], list[float]]:
        rows = [row for row in self.metrics if row["phase"] == phase and key in row]
        return [row[by] for row in rows], [row[key] for row in rows]
