"""`[recover]`: winning back short inputs."""

from typing import Annotated

from pydantic import Field

from longctx.config.sections.base import StageSettings, Whole
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.search import SearchSettings
from longctx.config.sections.train import TrainSettings


class RecoverSettings(StageSettings):
    PHASES = ("train", "search", "gate")
    FOLLOWS = True
    UNREAD = ("search.attention_scale", "search.adaptation_steps")

    enabled: bool = True
    """Whether `longctx run` includes the stage."""
    max_perplexity_ratio: Annotated[float, Field(gt=0)] = 1.02
    """The gate: short-input perplexity under the long factors, over the base's."""
    perplexity_windows: Whole = 64
    """Test windows, of the base's length, that measure it. 0 leaves short inputs to `gate.drift`."""
    short_set: bool = True
    """Search a second set of factors for short inputs, which only `export --two-sets` uses."""
    train: TrainSettings = TrainSettings()
    search: SearchSettings = SearchSettings()
    gate: GateSettings = GateSettings()

    @property
    def wanted(self) -> bool:
        return self.enabled

    def idle(self, key: str) -> str | None:
        if key == "max_perplexity_ratio" and not self.perplexity_windows:
            return "recover.perplexity_windows is 0; the limit is recover.gate.drift.max_perplexity_ratio"
        if key.startswith("search.") and not self.short_set:
            return "recover.short_set is false"
        return super().idle(key)
