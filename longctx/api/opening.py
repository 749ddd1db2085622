"""What the commands that only read a model share."""

from collections.abc import Sequence
from pathlib import Path

from longctx.config import recipes, tables
from longctx.config.recipes import Data, Overrides
from longctx.config.schema import Recipe
from longctx.config.sections.gate import QuestionSettings
from longctx.errors import LongctxError
from longctx.runner import session
from longctx.runtime import console
from longctx.store.checkpoint import Checkpoint
from longctx.store.outcome import resolve_checkpoint

Lengths = Sequence[int | str]
_USUAL_KEYS = ("data.", "runtime.", "model.imports", "model.window")


def exact_lengths(lengths: Lengths) -> list[int]:
    return sorted({recipes.length(each, "--lengths") for each in lengths})


def question_settings(file: str | Path | None, depths: Sequence[float] | None, chat: bool | None) -> QuestionSettings:
    given = {"file": file and str(file), "depths": depths, "chat": chat}
    return tables.validate(QuestionSettings, {key: value for key, value in given.items() if value is not None}, "eval")


def settings_for(data: Data, overrides: Overrides, under: tables.Table | None = None) -> Recipe:
    table = recipes.apply_overrides(recipes.data_table(data), overrides)
    recipe = recipes.check_recipe(tables.merge(under or {}, table))
    for key in tables.flatten(table):
        if not key.startswith(_USUAL_KEYS):
            raise LongctxError(f"--set {key} has no effect on an evaluation. It takes data and runtime keys.")
    return recipe


def open_model(ckpt: str | Path, data: Data, overrides: Overrides) -> tuple[Recipe, Checkpoint]:
    recipe = settings_for(data, overrides)
    session.prepare_process(recipe)
    return recipe, Checkpoint.open(resolve_checkpoint(ckpt), recipe.model.window)


def open_at_lengths(
    ckpt: str | Path, data: Data, overrides: Overrides, lengths: Lengths
) -> tuple[Recipe, Checkpoint, list[int]]:
    """The lengths default to the base's window and the checkpoint's."""
    exact = exact_lengths(lengths)
    recipe, checkpoint = open_model(ckpt, data, overrides)
    exact = exact or sorted({checkpoint.manifest.base_window, checkpoint.manifest.window})
    console.say(f"Evaluating {checkpoint.source} at {' and '.join(f'{length:,}' for length in exact)} tokens")
    return recipe, checkpoint, exact
