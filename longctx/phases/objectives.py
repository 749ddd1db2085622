"""What a long stage can train by: the values of `train.objective`."""

from typing import Protocol

from transformers import PreTrainedModel

from longctx.phases import distilling, training
from longctx.phases.base import Base
from longctx.phases.workspace import Workspace
from longctx.rope.factors import RopeFactors
from longctx.store.checkpoint import Checkpoint


class Training(Protocol):
    def check(self, work: Workspace, base: Base, window: int) -> None: ...

    def train(self, work: Workspace, parent: Checkpoint, factors: RopeFactors, window: int) -> PreTrainedModel:
        """The parent's weights, trained under `factors` for `window` tokens."""


_OBJECTIVES: dict[str, Training] = {"next_token": training, "distil": distilling}


def chosen(work: Workspace) -> Training:
    return _OBJECTIVES[work.settings.train.objective]
