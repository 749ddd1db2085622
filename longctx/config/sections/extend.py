"""`[extend]`: one stage for each target."""

from typing import Any

from pydantic import Field, field_validator

from longctx.config.lengths import Target, parse_length
from longctx.config.sections.base import StageSettings
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.search import SearchSettings
from longctx.config.sections.train import TrainSettings


class Extension(StageSettings):
    PHASES = ("search", "train", "gate")

    finetune: bool = True
    """Fine-tune under the searched factors."""
    search: SearchSettings = SearchSettings()
    train: TrainSettings = TrainSettings()
    gate: GateSettings = GateSettings()


class ExtendSettings(Extension):
    targets: tuple[Target, ...] = ()
    """The ladder: lengths, or multiples of the base's window such as `"4x"`."""
    at: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Keys that differ for one target, such as `extend.at.256000.train.steps`."""

    @field_validator("at")
    @classmethod
    def _exact_lengths(cls, at: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        return {str(parse_length(target)): keys for target, keys in at.items()}
