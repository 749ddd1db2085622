"""A measured number as people read it, and what each kind of measurement means."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

MEANINGS = {
    "context": "Gain: the loss that a far passage saves on the text that really follows it, as a share of what it "
    "saves the base inside its own window.",
    "questions": "Questions: right answers to your own questions, beside the base with each document alone.",
    "recall": "Recall: seven-digit numbers planted in real text and asked for by name, beside the base in its own "
    "window.",
    "far_loss": "Far-token loss: how well a long text's end is predicted after all of it, and after only the base's "
    "window of it.",
    "drift": "Short inputs: the change from the base on inputs that fit its window. KL is the divergence of the two "
    "models' predictions, in nats.",
    "passkey": "Passkey: one five-digit key hidden in a long text, beside the base in its own window. A spliced "
    "trial's key is added to the cache of a text that has already been read.",
}
HEADER = ("", "Result", "95% interval", "Base", "Limit", "")


@dataclass(frozen=True)
class Figure:
    label: str
    text: str
    interval: str = ""
    base: str = ""
    limit: str = ""
    passed: bool | None = None
    """None for a figure that no limit applies to."""

    def cells(self) -> tuple[str, ...]:
        """Under `HEADER`."""
        outcome = "" if self.passed is None else "pass" if self.passed else "FAIL"
        return self.label, self.text, self.interval, self.base, self.limit, outcome


def between(bounds: Sequence[float] | None, form: str, shift: float = 0) -> str:
    return f"{bounds[0] + shift:{form}} to {bounds[1] + shift:{form}}" if bounds else ""


def score(row: dict[str, Any]) -> str:
    return f"{row['correct']}/{row['trials']}"


def by_quarter(row: dict[str, Any]) -> str:
    return " ".join(f"{right}/{count}" for right, count in row.get("by_depth", ()))


def meanings(names: Iterable[str]) -> list[str]:
    return [MEANINGS[name] for name in dict.fromkeys(names) if name in MEANINGS]
