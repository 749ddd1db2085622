"""`[pretrain]`: the first stage."""

from longctx.config.sections.base import StageSettings
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.train import TrainSettings


class PretrainSettings(StageSettings):
    UNREAD = tuple(
        f"train.{key}"
        for key in (
            "objective",
            "window",
            "skip_tokens",
            "skip_chunks",
            "skip_layout",
            "short_share",
            "full_span_share",
            "short_needle_share",
        )
    )

    train: TrainSettings = TrainSettings()
    gate: GateSettings = GateSettings()
