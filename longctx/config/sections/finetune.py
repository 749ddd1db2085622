"""`[finetune]`: chat tuning."""

from typing import Literal

from longctx.config.sections.base import StageSettings
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.train import TrainSettings


class FinetuneSettings(StageSettings):
    FOLLOWS = True
    UNREAD = ("train.objective", "train.short_share", "train.short_needle_share", "train.repeat_share")

    data: str | None = None
    """Chat data: a file, folder or hub data set. Setting it adds the stage to `longctx run`."""
    column: str = "messages"
    """The column with each conversation's list of messages. The usual layouts are found without it."""
    chat_template: str | None = None
    """A Jinja file, for a tokenizer that has no chat template."""
    rules: Literal[1, 2] = 2
    """With 1, conversations are cut into windows as release 003f614 cut them. A stage that it began sets this."""
    train: TrainSettings = TrainSettings()
    gate: GateSettings = GateSettings()

    @property
    def wanted(self) -> bool:
        return self.data is not None
