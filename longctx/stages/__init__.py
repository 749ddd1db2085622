"""One file for each kind of stage, named after its table in the recipe."""

import importlib
from typing import Any, Protocol, cast

from longctx.config.stage import Stage
from longctx.data.corpus import Corpus
from longctx.phases.base import Base
from longctx.phases.context import StageContext
from longctx.store.verdict import Verdict


class StageCode(Protocol):
    def texts(self, ctx: StageContext) -> list[Corpus]:
        """The text that its result depends on, in the order of `lineage.ROLES`."""

    def check(self, ctx: StageContext, base: Base, window: int) -> None:
        """Refuse now whatever would fail later. `window` is the longest that the run will reach."""

    def run(self, ctx: StageContext, parent: Any) -> Verdict:
        """Write a checkpoint and gate it. The parent is a `Checkpoint`, or the `Base` for the first stage."""


def code_of(stage: Stage) -> StageCode:
    return cast(StageCode, importlib.import_module(f"{__name__}.{stage.kind}"))
