"""What each phase of a stage was built from, so that a change redoes only the phases that it reaches."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from longctx import files
from longctx.config import tables
from longctx.config.schema import Recipe
from longctx.config.stage import PRETRAIN, Stage
from longctx.config.tables import Table

SETTINGS = "settings.json"
ROLES = ("validation", "test", "train", "chat")
CHAT_READING = 2
"""It rises when a correction changes the tokens or the mask of some conversations, such as those with empty answers."""
_TEXT_READ = {"search": ("validation", "test"), "train": ("validation", "train", "chat"), "gate": ("test",)}
_GATE_KEYS = ("max_perplexity_ratio", "perplexity_windows")
_SEARCH_KEYS = ("short_set",)
_REMEDY = "Move it away and type the same command again."


def former_settings(stored: Table) -> Table:
    """The keys that `stored` is too old to have, where the default is not what its release did."""
    return {f"{name}.rules": 1 for name in ("data", "finetune") if name in stored and "rules" not in stored[name]}


def with_defaults(stored: Table, now: Table) -> Table:
    """Flat. Keys that a later release added are not in `stored`, and count as their defaults."""
    defaults = tables.flatten(Recipe().model_dump(mode="json"))
    defaults |= former_settings(stored)
    return {key: defaults[key] for key in tables.flatten(now) if key in defaults} | tables.flatten(stored)


def _phases_reading(key: str, stage: Stage, settings: Table) -> tuple[str, ...]:
    section, _, rest = key.partition(".")
    if section == "data" or key == "finetune.data":  # text is known by its content, wherever it lies
        return ()
    if section != stage.kind:
        return stage.phases
    table = rest.partition(".")[0]
    only_measured = stage == PRETRAIN and settings["model.source"] and not settings["model.continue_pretraining"]
    trains = settings.get("extend.finetune", not only_measured)
    if table == "train" and not trains:
        return ()
    if rest in ("gate.suite", "gate.chat"):  # search and training plant the gate's kind of needle
        own = f"{stage.kind}."
        searched = settings.get(own + "search.fitness", "perplexity") != "perplexity"
        trained = settings[own + "train.needle_share"] or settings[own + "train.short_needle_share"]
        return ("gate", *["search"] * searched, *["train"] * bool(trains and trained))
    if table == "gate" or rest in _GATE_KEYS:
        return ("gate",)
    return ("search",) if table == "search" or rest in _SEARCH_KEYS else ("train",)


@dataclass(frozen=True)
class Origin:
    """A stage's `settings.json`."""

    parent: str | None
    parent_digest: str | None
    data: list[str]
    """The fingerprints of its text, in the order of `ROLES`."""
    tracker_id: str
    settings: Table
    plan: Table | None = None
    """What a budget chose for it. None in a stage that an earlier release began."""
    chat_reading: int = 1
    """The `CHAT_READING` that its conversations' fingerprint was made under."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        record = files.read_record(folder / SETTINGS, _REMEDY)
        return cls(**{field.name: record[field.name] for field in fields(cls) if field.name in record})

    def write(self, folder: Path, stage: Stage) -> None:
        files.write_record(folder / SETTINGS, {**asdict(self), "phases": self.digests(stage)})

    def digests(self, stage: Stage, flat: Mapping[str, Any] | None = None) -> dict[str, str]:
        """For each phase: its settings, its text, and the digest of the phase or parent before it."""
        flat = dict(flat or tables.flatten(self.settings))
        texts = dict(zip(ROLES, self.data, strict=False))
        digests, before = {}, self.parent_digest
        for phase in stage.phases:
            own = {key: value for key, value in flat.items() if phase in _phases_reading(key, stage, flat)}
            digests[phase] = before = files.digest([before, own, [texts.get(role) for role in _TEXT_READ[phase]]])
        return digests

    def first_outdated(self, stage: Stage, now: Self) -> str | None:
        """The first phase that `now` would build from something else."""
        then = self.digests(stage, with_defaults(self.settings, now.settings))
        return next((phase for phase, digest in now.digests(stage).items() if digest != then[phase]), None)

    def changes(self, settings: Table) -> dict[str, str]:
        """Each key that differs, and how."""
        return tables.differences(with_defaults(self.settings, settings), settings)
