"""Nested tables of settings: reading TOML, merging, comparing, and validating with a clear message."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from longctx import files
from longctx.errors import LongctxError

Table = dict[str, Any]
Schema = TypeVar("Schema", bound=BaseModel)
_BUDGETS = {"steps", "tokens", "epochs"}


def bundled_names(folder: str) -> list[str]:
    return sorted(path.stem for path in files.bundled(folder).glob("*.toml"))


def locate(name: str, folder: str, noun: str) -> Path:
    """A bundled TOML file by name, or the user's own by path."""
    if name in bundled_names(folder):
        return files.bundled(folder) / f"{name}.toml"
    if not files.user_path(name).is_file():
        raise LongctxError(f"No {noun} {name!r}. Give a TOML file or one of: {', '.join(bundled_names(folder))}.")
    return files.user_path(name)


def read_table(path: Path) -> Table:
    try:
        return tomllib.loads(files.read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise LongctxError(f"{path} is not valid TOML: {error}.") from error


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Table:
    """`changes` laid over `base`. A training budget replaces the old one, whatever its unit."""
    new_budget = any(changes.get(key) is not None for key in _BUDGETS)
    merged = {key: value for key, value in base.items() if not (new_budget and key in _BUDGETS)}
    for key, value in changes.items():
        old = merged.get(key)
        merged[key] = merge(old, value) if isinstance(value, dict) and isinstance(old, dict) else value
    return merged


def rivals(key: str) -> list[str]:
    """A dotted key, and any others that set the same thing in another unit."""
    table, _, name = key.rpartition(".")
    return [f"{table}.{unit}" for unit in _BUDGETS] if name in _BUDGETS else [key]


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    flat: Table = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    before, after = flatten(old), flatten(new)
    keys = sorted(key for key in before | after if before.get(key) != after.get(key))
    return {key: f"{key} (was {before.get(key)!r}, now {after.get(key)!r})" for key in keys}


def dotted_keys(schema: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += dotted_keys(field.annotation, f"{prefix}{name}.")
    return keys


def validate(schema: type[Schema], table: Mapping[str, Any], where: str, prefix: str = "") -> Schema:
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            key = next(iter(flatten({key: problem["input"]})), key)
            nearest = difflib.get_close_matches(key, dotted_keys(schema), n=1, cutoff=0)[0]
            raise LongctxError(f"{where}: unknown key {prefix}{key}. The nearest is {prefix}{nearest}.") from error
        reason = problem["msg"].removeprefix("Value error, ")
        given = "" if problem["type"] in ("value_error", "missing") else f", not {problem['input']!r}"
        raise LongctxError(": ".join(filter(None, [where, prefix + key, reason])) + f"{given}.") from error
