"""What every measurement gives. Gates, `eval`, `compare`, the report and the model card all read this."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Figure:
    """One number for people to read."""

    label: str
    text: str
    interval: str = ""


@dataclass(frozen=True)
class Result:
    name: str
    results: list[dict[str, Any]]
    """The numbers, for programs."""
    figures: list[Figure]
    failures: list[str]
    notes: list[str] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)


def between(bounds: list[float] | None, form: str, shift: float = 0) -> str:
    return f"{bounds[0] + shift:{form}} to {bounds[1] + shift:{form}}" if bounds else ""
