"""A stage as a value. This is the only place that writes or reads a stage's name."""

import functools
import re
from dataclasses import dataclass
from typing import Any, Self

from longctx.config import recipes
from longctx.config.schema import Recipe
from longctx.config.sections.base import StageSettings
from longctx.config.tables import Table

KINDS: dict[str, type[StageSettings]] = {
    name: type(field.default) for name, field in Recipe.model_fields.items() if isinstance(field.default, StageSettings)
}
"""In the order in which they run."""


@functools.total_ordering
@dataclass(frozen=True)
class Stage:
    kind: str
    target: int = 0
    """0 for a stage that is not an extension."""

    @classmethod
    def extension(cls, target: object, where: str = "--target") -> Self:
        return cls("extend", recipes.length(target, where))

    @classmethod
    def named(cls, name: str) -> Self | None:
        """The stage that a folder of this name holds, if any."""
        if match := re.fullmatch(r"extend-([1-9][0-9]*)", name):
            return cls("extend", int(match[1]))
        return cls(name) if name in KINDS and name != "extend" else None

    @classmethod
    def typed(cls, text: str, flag: str) -> Self | None:
        """As `named`, but the target may be spelled like any length."""
        kind, dash, target = text.partition("-")
        return (
            cls.extension(target, flag)
            if kind == "extend" and dash
            else cls.named("pretrain" if text == "base" else text)
        )

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.target}" if self.target else self.kind

    def label(self, pretrains: bool) -> str:
        """As people are shown it. Nothing is pretrained in an adopted model's first stage."""
        return "base" if self.kind == "pretrain" and not pretrains else self.name

    def __str__(self) -> str:
        return self.name

    def __lt__(self, other: Self) -> bool:
        order = list(KINDS)
        return (order.index(self.kind), self.target) < (order.index(other.kind), other.target)

    @property
    def phases(self) -> tuple[str, ...]:
        return KINDS[self.kind].PHASES

    @property
    def follows(self) -> bool:
        return KINDS[self.kind].FOLLOWS

    def settings(self, recipe: Recipe) -> Any:
        """Its own table of the recipe."""
        return recipes.extension_at(recipe, self.target) if self.target else getattr(recipe, self.kind)

    def trains(self, recipe: Recipe) -> bool:
        return recipe.model.pretrains if self.kind == "pretrain" else getattr(self.settings(recipe), "finetune", True)

    def spellings(self, key: str) -> list[str]:
        """The recipe keys that set one of its own, the narrowest first."""
        return [*[f"extend.at.{self.target}.{key}"] * bool(self.target), f"{self.kind}.{key}"]

    def inputs(self, recipe: Recipe) -> Table:
        """All the settings that decide its result. `runtime` and `logging` do not."""
        shared = recipe.model_dump(mode="json", include={"seed", "model", "data"})
        return shared | {self.kind: self.settings(recipe).model_dump(mode="json", exclude={"enabled"})}


PRETRAIN, RECOVER = Stage("pretrain"), Stage("recover")


def stages_of(recipe: Recipe, window: int) -> list[Stage]:
    """The recipe's stages for a base with this window."""
    extensions = [Stage("extend", target) for target in recipes.targets(recipe, window)]
    others = [stage for kind in KINDS if (stage := Stage.named(kind)) and stage.settings(recipe).wanted]
    return sorted([*extensions, *(stage for stage in others if extensions or stage != RECOVER)])
