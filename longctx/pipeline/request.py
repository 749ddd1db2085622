"""From what was typed, and what the folder remembers, to one recipe."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from longctx.config import recipes, tables
from longctx.config.recipes import Overrides
from longctx.config.schema import Recipe
from longctx.config.tables import Table
from longctx.errors import LongctxError
from longctx.pipeline.folder import kind_of, resolve_checkpoint, target_of

_PATH_KEYS = (
    "model.source", "model.tokenizer", "model.config_file", "data.source", "finetune.data", "finetune.chat_template",
    "init_factors", "gate.suite",
)  # fmt: skip


def _anchored(table: Table) -> Table:
    """Paths made absolute, so that a run continues from any working folder."""
    named = {"builtin", "pg19", *tables.bundled_names("eval")}
    found = {k: v for k, v in tables.flatten(table).items() if k.endswith(_PATH_KEYS) and isinstance(v, str)}
    local = {key: Path(value).expanduser() for key, value in found.items() if value and value not in named}
    return recipes.apply_overrides(table, {key: str(path.resolve()) for key, path in local.items() if path.exists()})


@dataclass(frozen=True)
class Request:
    name: str
    table: Table
    """The recipe as it was read, so that a later release's bundled one does not change a stored run."""
    overrides: Table
    recipe: Recipe

    @classmethod
    def build(
        cls,
        recipe: str | Path | None = None,
        model: str | Path | None = None,
        data: str | Path | None = None,
        overrides: Overrides = (),
        remembered: dict[str, Any] | None = None,
    ) -> Self:
        remembered = remembered or {}
        name = str(recipe or remembered.get("recipe") or ("adopt" if model else "cpu"))
        kept = name == remembered.get("recipe") and (recipe is None or name in tables.bundled_names("stages"))
        table = remembered["table"] if kept else _anchored(recipes.read_recipe(name))
        given = {
            key: str(value) for key, value in (("model.source", model), ("data.source", data)) if value is not None
        }
        typed = recipes.apply_overrides(recipes.apply_overrides({}, given), overrides)
        changes = tables.merge(remembered.get("overrides", {}), _anchored(typed))
        return cls(name, table, changes, recipes.check_recipe(tables.merge(table, changes)))

    def to_record(self) -> dict[str, Any]:
        return {"recipe": self.name, "table": self.table, "overrides": self.overrides}

    def model_source(self) -> str | None:
        if self.recipe.model.source is None and self.name == "adopt":
            raise LongctxError("The adopt recipe needs a pretrained model. Name one with --model.")
        return self.recipe.model.source and resolve_checkpoint(self.recipe.model.source)


def ladder(recipe: Recipe, window: int) -> list[str]:
    """The recipe's stages for a base with this window."""
    extensions = [f"extend-{target}" for target in recipes.targets(recipe, window)]
    recover = ["recover"] if extensions and recipe.recover.enabled else []
    return ["pretrain", *extensions, *recover, *(["finetune"] if recipe.finetune.data else [])]


def stage_settings(recipe: Recipe, stage: str) -> Table:
    """All that decides a stage's result. `runtime` and `logging` do not, so they may change on a resume."""
    kind = kind_of(stage)
    own = recipes.extension_at(recipe, target_of(stage)) if kind == "extend" else getattr(recipe, kind)
    shared = recipe.model_dump(mode="json", include={"seed", "model", "data"})
    return shared | {kind: own.model_dump(mode="json", exclude={"enabled"})}


def refuse_changes(stored: Table, now: Table, folder: Path) -> None:
    """Keys that a later release added are not in `stored`, and are compared with their defaults."""
    defaults = tables.flatten(Recipe().model_dump(mode="json"))
    before = {key: defaults[key] for key in tables.flatten(now) if key in defaults} | tables.flatten(stored)
    if changed := tables.differences(before, now):
        raise LongctxError(
            f"{folder} was started with other settings: {'; '.join(changed[:8])}"
            f"{f'; and {len(changed) - 8} more' if len(changed) > 8 else ''}. "
            "Go back to them, use another folder, or remove that one to do it again."
            + (" To change only one target, use extend.at.TARGET.KEY." if changed[0].startswith("extend.") else "")
        )
