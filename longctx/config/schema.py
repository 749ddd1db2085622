"""A recipe: its tables, with the stages in the order in which they run."""

from typing import Annotated

from pydantic import Field

from longctx.config.sections.base import Settings
from longctx.config.sections.data import DataSettings
from longctx.config.sections.extend import ExtendSettings
from longctx.config.sections.finetune import FinetuneSettings
from longctx.config.sections.logging import LoggingSettings
from longctx.config.sections.model import ModelSettings
from longctx.config.sections.pretrain import PretrainSettings
from longctx.config.sections.recover import RecoverSettings
from longctx.config.sections.runtime import RuntimeSettings


class Recipe(Settings):
    description: str = ""
    """One line for `longctx recipes list`."""
    seed: Annotated[int, Field(ge=0, lt=2**64, strict=True)] = 0
    """Seeds the weights, the data order, the search and the gates."""
    minutes: Annotated[float, Field(gt=0, le=10**6)] | None = None
    """A budget for the whole run, gates included. It sizes the search, the trials and `distil`'s steps."""
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    logging: LoggingSettings = LoggingSettings()
    pretrain: PretrainSettings = PretrainSettings()
    extend: ExtendSettings = ExtendSettings()
    recover: RecoverSettings = RecoverSettings()
    finetune: FinetuneSettings = FinetuneSettings()
