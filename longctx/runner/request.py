"""From what was typed, and what the folder remembers, to one recipe."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from longctx import files
from longctx.config import recipes, tables
from longctx.config.recipes import Data, Overrides
from longctx.config.schema import Recipe
from longctx.config.stage import Stage
from longctx.config.tables import Table
from longctx.errors import LongctxError
from longctx.store.lineage import former_settings
from longctx.store.outcome import resolve_checkpoint

_PATH_KEYS = (
    "model.source", "model.tokenizer", "model.config_file", "data.source", "finetune.data", "finetune.chat_template",
    "data.more", "init_factors", "gate.suite", "gate.questions.file",
)  # fmt: skip
_NEED_A_MODEL = ("adopt", "distil")


def _anchored(table: Table) -> Table:
    """Paths made absolute, so that a run continues from any working folder."""
    named = {"builtin", "pg19", *tables.bundled_names("eval")}

    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(each) for each in value]
        is_local = isinstance(value, str) and value and value not in named and files.user_path(value).exists()
        return str(files.user_path(value).resolve()) if is_local else value

    found = {key: absolute(value) for key, value in tables.flatten(table).items() if key.endswith(_PATH_KEYS)}
    return recipes.apply_overrides(table, found)


def _without_narrower(earlier: Table, typed: Table) -> Table:
    """A key that is typed for every extension replaces one that was typed earlier for a single target."""
    general = tables.flatten(typed)
    flat = tables.flatten(earlier)
    stale = [key for key in flat if key.startswith("extend.at.") and f"extend.{key.split('.', 3)[-1]}" in general]
    return recipes.apply_overrides({}, {key: flat[key] for key in flat if key not in stale}) if stale else earlier


@dataclass(frozen=True)
class Request:
    """A recipe, and what the user has typed over it. A stage's plan goes between the two."""

    name: str
    table: Table
    """The recipe as it was read, so that a later release's bundled one does not change a stored run."""
    overrides: Table
    recipe: Recipe
    typed: Table = field(default_factory=dict)
    """The settings that came with this very call."""

    @classmethod
    def build(
        cls,
        recipe: str | Path | None = None,
        model: str | Path | None = None,
        data: Data = None,
        overrides: Overrides = (),
        remembered: dict[str, Any] | None = None,
        usual: str | None = None,
    ) -> Self:
        """`usual` is the recipe for a pretrained model where none is named."""
        remembered = remembered or {}
        name = str(recipe or remembered.get("recipe") or ((usual or "adopt") if model else "cpu"))
        kept = name == remembered.get("recipe") and (recipe is None or name in tables.bundled_names("stages"))
        table = remembered["table"] if kept else _anchored(recipes.read_recipe(name))
        given = recipes.data_table(data) | ({} if model is None else {"model": {"source": str(model)}})
        typed = _anchored(recipes.apply_overrides(given, overrides))
        changes = tables.merge(_without_narrower(remembered.get("overrides", {}), typed), typed)
        checked = recipes.check_recipe(tables.merge(table, changes))
        new = typed if kept or remembered else tables.merge(table, typed)
        recipes.refuse_unread(checked, new)
        return cls(name, table, changes, checked, typed)

    def resolved(self, plans: Mapping[Stage, Table]) -> Recipe:
        """The recipe under these stages' plans. What the user typed wins over them."""
        typed = tables.flatten(self.overrides)
        keys = {
            stage.spellings(key)[0]: value
            for stage, plan in plans.items()
            for key, value in plan.get("keys", {}).items()
            if not any(each in typed for rival in tables.rivals(key) for each in stage.spellings(rival))
        }
        return (
            recipes.check_recipe(tables.merge(recipes.apply_overrides(self.table, keys), self.overrides))
            if keys
            else self.recipe
        )

    def with_override(self, change: Overrides) -> Self:
        return replace(self.build(overrides=change, remembered=self.to_record()), typed=self.typed)

    def as_begun(self, stored: Iterable[Table]) -> Self:
        """Under the rules of the release that wrote these stages' settings, unless others were asked for."""
        asked = tables.flatten(self.overrides)
        former = {key: value for each in stored for key, value in former_settings(each).items() if key not in asked}
        return self.with_override(former) if former else self

    def without_weighted_skips(self, why: str) -> Self:
        """For a model on the stock path. A recipe's weighted skips become plain ones, and typed ones are refused."""
        weighted = [k for k, v in tables.flatten(self.recipe.model_dump()).items() if v == "weighted"]
        keys = [key for key in weighted if key.endswith(".window")]
        if typed := [key for key in keys if key in tables.flatten(self.overrides)]:
            raise LongctxError(f"{typed[0]}=weighted cannot apply, since {why}. Set it to plain or full.")
        return self.with_override(dict.fromkeys(keys, "plain"))

    def to_record(self) -> dict[str, Any]:
        return {"recipe": self.name, "table": self.table, "overrides": self.overrides}

    def model_source(self) -> str | None:
        if self.recipe.model.source is None and self.name in _NEED_A_MODEL:
            raise LongctxError(f"The {self.name} recipe needs a pretrained model. Name one with --model.")
        return self.recipe.model.source and resolve_checkpoint(self.recipe.model.source)
