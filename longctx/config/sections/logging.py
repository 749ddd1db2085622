"""`[logging]`: the trackers."""

from typing import Self

from pydantic import model_validator

from longctx.config.sections.base import Settings


class LoggingSettings(Settings):
    trackers: tuple[str, ...] = ()
    """Accelerate trackers that mirror `metrics.jsonl`: `wandb`, `tensorboard`, `swanlab` and others."""
    project: str = "longctx"
    """The trackers' project."""
    entity: str | None = None
    """The wandb entity or SwanLab workspace."""
    run_name: str | None = None
    """The trackers' run name, to which the stage is added. Unset is the run folder's name."""
    upload_checkpoint: bool = False
    """Upload the last stage's checkpoint to wandb as an artifact."""

    @model_validator(mode="after")
    def _upload_needs_wandb(self) -> Self:
        if self.upload_checkpoint and "wandb" not in self.trackers:
            raise ValueError("upload_checkpoint needs wandb among the trackers")
        return self
