"""Evaluation suites: the wording, sizes and thresholds of a retrieval test."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from longctx.config import tables
from longctx.config.lengths import MAX_TRIALS, Length
from longctx.config.sections.base import Settings, Share

Few = Annotated[int, Field(ge=1, le=32)]
Trials = Annotated[int, Field(ge=1, le=MAX_TRIALS)]
Text = Annotated[str, Field(min_length=1)]


class Suite(Settings):
    name: Text
    version: int
    kind: Literal["needles", "tracking"] = "needles"
    """`needles` asks for the values of named keys; `tracking` for the variables that a value was passed to."""
    instruction: str
    filler: Text
    needle: Text
    """States that `{name}` has `{value}`."""
    link: str = ""
    """For `tracking`: states that `{name}` takes the value of `{source}`."""
    question: Text
    answer_prefix: str
    names: tuple[str, ...] = ("key",)
    keys: Few = 1
    """Names, or chains of variables, in the haystack. Those not asked for are distractors."""
    values: Few = 1
    """Values of each name, or variables in each chain."""
    queries: Few = 1
    """Names asked for."""
    digits: Annotated[int, Field(ge=4, le=12)] = 5
    depths: tuple[Share, Share] = (0.0, 1.0)
    """The range over which the trials' depths are spread evenly."""
    spare_tokens: Annotated[int, Field(ge=1, le=1024)] = 2
    """Room beyond the expected answer, so that a number which runs on is seen to be wrong."""
    trials: Trials = 20
    long_from: Length = 2_048_000
    long_trials: Trials = 10
    control_trials: Trials = 3
    min_accuracy: Share = 0.9

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        tracking = self.kind == "tracking"
        needed = self.keys * self.values if tracking else self.keys
        if len(set(self.names)) < needed:
            raise ValueError(f"it needs {needed} different names and has {len(set(self.names))}")
        if self.queries > (1 if tracking else self.keys):
            raise ValueError("queries cannot exceed keys, and tracking asks about one chain")
        if "{value}" not in self.needle:
            raise ValueError("needle must contain {value}")
        if (tracking or self.keys > 1) and "{name}" not in self.needle:
            raise ValueError("needle must contain {name}")
        if tracking and not ("{name}" in self.link and "{source}" in self.link):
            raise ValueError("link must contain {name} and {source}")
        return self

    def trials_at(self, length: int) -> int:
        return self.long_trials if length >= self.long_from else self.trials


def load_suite(name: str) -> Suite:
    path = tables.locate(name, "eval", "suite")
    return tables.validate(Suite, tables.read_table(path), str(path))
