"""What a long stage can train by: the values of `train.objective`."""

from typing import Protocol

from longctx.phases import distilling, training
from longctx.phases.base import Base
from longctx.phases.context import StageContext, Trained
from longctx.rope.factors import RopeFactors
from longctx.store.checkpoint import Checkpoint


class Training(Protocol):
    def check(self, ctx: StageContext, base: Base, window: int) -> None: ...

    def train(self, ctx: StageContext, parent: Checkpoint, factors: RopeFactors, window: int) -> Trained:
        """The parent's weights, trained under `factors` for `window` tokens."""


_OBJECTIVES: dict[str, Training] = {"next_token": training, "distil": distilling}


def chosen(ctx: StageContext) -> Training:
    return _OBJECTIVES[ctx.settings.train.objective]
