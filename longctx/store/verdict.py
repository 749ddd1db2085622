"""A gate's result. What was not run has not passed."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from longctx import files
from longctx.errors import LongctxError
from longctx.store.figures import Figure, between, by_quarter, meanings, score

VERDICT = "verdict.json"
_REMEDY = "Move it away and the gate is run again."


@dataclass(frozen=True, repr=False)
class Verdict:
    stage: str
    checkpoint_digest: str
    window: int
    suite: str
    suite_version: int
    haystack: str
    min_accuracy: float
    results: list[dict[str, Any]]
    """For each length: `length`, `trials`, `correct`, `accuracy`, `interval`, `by_depth` and how many were `spliced`.

    An extension's has `base`.
    """
    control: dict[str, Any]
    trials: list[dict[str, Any]]
    failures: list[str]
    gated: bool = True
    """False for a model that is only measured: an adopted one, or a baseline without RoPE."""
    accepted: bool = False
    """A failure that the user overrode."""
    notes: list[str] = field(default_factory=list)
    windows: dict[str, str] = field(default_factory=dict)
    """The kind of window that the search and the training used."""
    perplexity: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    peak_memory_gib: float = 0.0
    finished: float = 0.0
    measurements: list[dict[str, Any]] = field(default_factory=list)
    """The `Result` of each measurement besides the suite."""

    @property
    def passed(self) -> bool:
        return bool(self.results) and not (self.gated and self.failures)

    @property
    def deferred(self) -> bool:
        """It is stored as an accepted failure with no results, so that nothing takes it for a pass."""
        return not self.results

    def __repr__(self) -> str:
        return f"Verdict({self.stage} {self.outcome}: {self.summary()}; failures={self.failures})"

    def summary(self) -> str:
        return "; ".join(f"{self.suite} {r['correct']}/{r['trials']} at {r['length']:,}" for r in self.results)

    def figures(self) -> list[dict[str, Any]]:
        """The `label`, `text` and `interval` of each figure of the measurements."""
        return [figure for result in self.measurements for figure in result["figures"]]

    def rows(self) -> list[Figure]:
        """Every figure of the gate, with the suite's last."""
        found = [Figure(**figure) for figure in self.figures()]
        for row in self.results:
            limit = f"{math.ceil(self.min_accuracy * row['trials'] - 1e-9)} or more" if self.gated else ""
            passed = row["accuracy"] >= self.min_accuracy if self.gated else None
            label, base = f"{self.suite.capitalize()} at {row['length']:,}", score(row["base"]) if "base" in row else ""
            found.append(Figure(label, score(row), between(row["interval"], ".0%"), base, limit, passed))
            if row.get("by_depth") and row["trials"] >= len(row["by_depth"]):
                label = f"  by quarter of {row['length']:,}, with {row['spliced']} spliced"
                found.append(Figure(label, by_quarter(row), base=by_quarter(row.get("base", {}))))
        if self.control["correct"]:
            found.append(Figure("  answered without the needle", score(self.control), limit="0", passed=False))
        return found

    def meanings(self) -> list[str]:
        return [] if self.deferred else meanings([*(result["name"] for result in self.measurements), self.suite])

    @property
    def outcome(self) -> str:
        if self.passed:
            return "passed" if self.gated else "measured"
        return "deferred" if self.deferred else "failed, accepted" if self.accepted else "failed"

    def lineage_entry(self) -> dict[str, Any]:
        measured = {} if self.deferred else {"gate": self.summary()}
        return measured | {"outcome": self.outcome, "accepted_failed_gate": self.accepted}

    def write(self, folder: Path) -> None:
        # Without them, a verdict stays readable by releases that have no such field.
        record = {key: value for key, value in asdict(self).items() if value or key != "measurements"}
        files.write_record(folder / VERDICT, {"passed": self.passed, **record})

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / VERDICT).exists():
            return None
        record = files.read_record(folder / VERDICT, _REMEDY)
        record.pop("passed", None)
        try:
            return cls(**record)
        except TypeError as error:
            raise LongctxError(f"{folder / VERDICT} is damaged. {_REMEDY}") from error
