"""From what was typed, and what the folder remembers, to one recipe."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from longctx import files
from longctx.config import recipes, tables
from longctx.config.recipes import Overrides
from longctx.config.schema import Recipe
from longctx.config.tables import Table
from longctx.errors import LongctxError
from longctx.store.folder import resolve_checkpoint

_PATH_KEYS = (
    "model.source", "model.tokenizer", "model.config_file", "data.source", "finetune.data", "finetune.chat_template",
    "init_factors", "gate.suite",
)  # fmt: skip
_NEED_A_MODEL = ("adopt", "distil")


def _anchored(table: Table) -> Table:
    """Paths made absolute, so that a run continues from any working folder."""
    named = {"builtin", "pg19", *tables.bundled_names("eval")}
    found = {k: v for k, v in tables.flatten(table).items() if k.endswith(_PATH_KEYS) and isinstance(v, str)}
    local = {key: files.user_path(value) for key, value in found.items() if value and value not in named}
    return recipes.apply_overrides(table, {key: str(path.resolve()) for key, path in local.items() if path.exists()})


@dataclass(frozen=True)
class Request:
    """Three layers of settings. Each is laid over the one before."""

    name: str
    table: Table
    """The recipe as it was read, so that a later release's bundled one does not change a stored run."""
    planned: Table
    """What longctx chose for this machine and budget. It is stored, so a resumed run makes the same steps."""
    overrides: Table
    recipe: Recipe
    typed: Table = field(default_factory=dict)
    """The settings that came with this very call."""

    @classmethod
    def build(
        cls,
        recipe: str | Path | None = None,
        model: str | Path | None = None,
        data: str | Path | None = None,
        overrides: Overrides = (),
        remembered: dict[str, Any] | None = None,
        usual: str = "adopt",
    ) -> Self:
        """`usual` is the recipe for a pretrained model where none is named."""
        remembered = remembered or {}
        name = str(recipe or remembered.get("recipe") or (usual if model else "cpu"))
        kept = name == remembered.get("recipe") and (recipe is None or name in tables.bundled_names("stages"))
        table = remembered["table"] if kept else _anchored(recipes.read_recipe(name))
        planned = remembered.get("planned", {}) if name == remembered.get("recipe") else {}
        given = {
            key: str(value) for key, value in (("model.source", model), ("data.source", data)) if value is not None
        }
        typed = _anchored(recipes.apply_overrides(recipes.apply_overrides({}, given), overrides))
        changes = tables.merge(remembered.get("overrides", {}), typed)
        checked = recipes.check_recipe(tables.merge(tables.merge(table, planned), changes))
        new = typed if kept or remembered else tables.merge(table, typed)
        recipes.refuse_unread(checked, new)
        return cls(name, table, planned, changes, checked, typed)

    def with_plan(self, planned: Overrides) -> Self:
        record = self.to_record() | {"planned": recipes.apply_overrides({}, planned)}
        return replace(self.build(remembered=record), typed=self.typed)

    def with_override(self, change: Overrides) -> Self:
        return replace(self.build(overrides=change, remembered=self.to_record()), typed=self.typed)

    def to_record(self) -> dict[str, Any]:
        return {"recipe": self.name, "table": self.table, "planned": self.planned, "overrides": self.overrides}

    def model_source(self) -> str | None:
        if self.recipe.model.source is None and self.name in _NEED_A_MODEL:
            raise LongctxError(f"The {self.name} recipe needs a pretrained model. Name one with --model.")
        return self.recipe.model.source and resolve_checkpoint(self.recipe.model.source)
