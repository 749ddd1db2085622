"""From a recipe's name and `--set` overrides to a validated `Recipe`."""

import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from longctx import files
from longctx.config import tables
from longctx.config.lengths import parse_count, parse_length, parse_target
from longctx.config.schema import Recipe
from longctx.config.sections.base import StageSettings
from longctx.config.sections.extend import Extension
from longctx.config.suites import load_suite
from longctx.config.tables import Table
from longctx.errors import LongctxError, Unsuited

Overrides = Mapping[str, Any] | Sequence[str]
"""Dotted keys and their values, or `key=value` strings as `--set` takes them."""
Data = str | Path | Sequence[str | Path] | None
Targets = int | str | Sequence[int | str] | None
_WEIGHTED = re.compile(r"(.+):\s*(-?\d*\.?\d+)")


def recipe_path(name: str) -> Path:
    return tables.locate(name, "stages", "recipe")


def read_recipe(name: str) -> Table:
    return _exact_targets(tables.read_table(recipe_path(name)))


def _exact_targets(table: Table) -> Table:
    """Spell each `extend.at` key one way, so that `256k` and `256000` merge."""
    extend = table.get("extend")
    if isinstance(extend, dict) and isinstance(extend.get("at"), dict):
        extend["at"] = {str(length(target, "extend.at")): keys for target, keys in extend["at"].items()}
    return table


def count(value: object, where: str, parse: Callable[[object], int] = parse_count) -> int:
    try:
        return parse(value)
    except ValueError as error:
        raise LongctxError(f"{where}: {error}.") from error


def length(value: object, where: str) -> int:
    return count(value, where, parse_length)


def target(value: object, where: str) -> int | str:
    """A length, or a multiple of the base's window such as `4x`."""
    try:
        return parse_target(value)
    except ValueError as error:
        raise LongctxError(f"{where}: {error}.") from error


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise LongctxError(f"--set takes key=value, such as extend.train.steps=100, not {text!r}.")
    return key, _parse_value(value)


def _parse_value(text: str) -> Any:
    """A TOML value, where the shell may have eaten the quotes. `none` unsets a key."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and text.endswith("]"):
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        return None if text.lower() == "none" else text


def apply_overrides(table: Table, overrides: Overrides) -> Table:
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides):
        for part in reversed(key.split(".")):
            value = {part: value}
        table = tables.merge(table, _exact_targets(value))
    return table


def data_table(data: Data) -> Table:
    """The `data` table of one source or several. Each may end in `:WEIGHT`, and one without then weighs 1."""
    named = [] if data is None else [str(data)] if isinstance(data, str | Path) else [str(each) for each in data]
    found = [None if files.user_path(name).exists() else _WEIGHTED.fullmatch(name) for name in named]
    sources = [match[1] if match else name for name, match in zip(named, found, strict=True)]
    weights = [float(match[2]) if match else 1.0 for match in found] if any(found) and len(named) > 1 else []
    return {"data": {"source": sources[0], "more": sources[1:], "weights": weights}} if named else {}


def model_flags(base_window: int | str | None, portable: bool) -> Table:
    """`--base-window` and `--portable`, as the keys that they set."""
    flags: Table = {} if base_window is None else {"model.base_window": length(base_window, "--base-window")}
    return flags | ({"extend.search.portable": True} if portable else {})


def aim_flags(lengths: Targets, minutes: float | None) -> Table:
    """`--target` and `--minutes`, as the keys that they set."""
    given = [] if lengths is None else lengths if isinstance(lengths, list | tuple) else [lengths]
    flags: Table = {"extend.targets": [target(each, "--target") for each in given]} if given else {}
    return flags | ({} if minutes is None else {"minutes": minutes})


def extension_at(recipe: Recipe, target: int) -> Extension:
    """The `extend` settings with this target's own keys laid over them."""
    shared = recipe.extend.model_dump(exclude_unset=True, exclude={"targets", "at"})
    own = recipe.extend.at.get(str(target), {})
    return tables.validate(Extension, tables.merge(shared, own), "Recipe", f"extend.at.{target}.")


def targets(recipe: Recipe, window: int) -> list[int]:
    """The ladder's lengths for a base with this window."""
    return sorted({exact(each, window) for each in recipe.extend.targets})


def exact(target: int | str, window: int) -> int:
    """A checked target as a length."""
    return length(int(target[:-1]) * window if isinstance(target, str) else target, "extend.targets")


def check_recipe(table: Table) -> Recipe:
    recipe = tables.validate(Recipe, table, "Recipe")
    extensions = [extension_at(recipe, int(target)) for target in recipe.extend.at]
    for gate in (recipe.pretrain.gate, recipe.extend.gate, recipe.recover.gate, recipe.finetune.gate):
        load_suite(gate.suite)
    for extension in extensions:
        load_suite(extension.gate.suite)
    return recipe


def _stage_keys(recipe: Recipe, given: Table) -> Iterator[tuple[str, StageSettings, str]]:
    """Each key of a stage that is not at its default, with that stage's settings and its name there."""
    defaults = tables.flatten(Recipe().model_dump(mode="json"))
    for key, value in tables.flatten(given).items():
        kind, _, rest = key.partition(".")
        settings = getattr(recipe, kind, None)
        if kind == "extend" and rest.startswith("at.") and rest.count(".") > 1:
            _, at, rest = rest.split(".", 2)
            settings = extension_at(recipe, int(at))
        if isinstance(settings, StageSettings) and value != defaults.get(f"{kind}.{rest}"):
            yield key, settings, rest


def refuse_unread(recipe: Recipe, given: Table) -> None:
    """A key that its stage never reads must not seem to take effect."""
    for key, settings, rest in _stage_keys(recipe, given):
        if settings.ignores(rest):
            raise Unsuited(
                f"{key} has no effect: under these settings the {key.partition('.')[0]} stage never reads it"
            )


def idle_keys(recipe: Recipe, given: Table) -> list[str]:
    """A sentence for each key that other settings leave without effect. Releases accepted these, so they are let by."""
    found = ((key, settings.idle(rest)) for key, settings, rest in _stage_keys(recipe, given))
    return [f"{key} has no effect, since {reason}." for key, reason in found if reason]


def refuse_stray_targets(given: Table, known: Sequence[int]) -> None:
    for at in given.get("extend", {}).get("at", {}):
        if int(at) not in known:
            raise LongctxError(f"extend.at.{at} has no effect: the targets are {', '.join(map(str, known)) or 'none'}.")


def load_recipe(name: str, overrides: Overrides = ()) -> Recipe:
    """Read a bundled recipe or a TOML file, and validate it."""
    table = apply_overrides(read_recipe(name), overrides)
    recipe = check_recipe(table)
    refuse_unread(recipe, table)
    return recipe
