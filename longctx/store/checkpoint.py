"""A checkpoint: an immutable transformers folder plus `longctx.json`."""

import functools
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from longctx import files
from longctx.config.recipes import apply_overrides
from longctx.config.sections.runtime import RuntimeSettings
from longctx.data.stops import stop_tokens
from longctx.errors import LongctxError
from longctx.model import build, frozen, vocabulary
from longctx.model.language import LanguageModel
from longctx.model.source import ModelSource
from longctx.rope import geometry as rope
from longctx.rope.factors import RopeFactors
from longctx.runtime import console
from longctx.store.folder import MANIFEST
from longctx.store.lineage import former_settings
from longctx.store.side_files import copy_side_files
from longctx.store.verdict import Verdict

SHARD_BYTES = 2**30
"""Writing a shard takes a copy of it."""


@dataclass(frozen=True)
class Manifest:
    stage: str
    window: int
    base_window: int
    parent: str | None = None
    lineage: list[dict[str, Any]] = field(default_factory=list)
    """Each stage that led here, oldest first, with its gate's result and any override."""
    factors: RopeFactors | None = None
    short_factors: RopeFactors | None = None
    base_positions: dict[str, Any] = field(default_factory=dict)
    """The base's RoPE keys. `config.json` holds the scaled ones, so stock transformers never runs it unscaled."""
    trained_on_retrieval: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)

    @property
    def data(self) -> dict[str, Any]:
        """The `data` table that it was made with, if longctx made it."""
        return apply_overrides(self.settings, former_settings(self.settings)).get("data", {})

    @property
    def portable(self) -> bool:
        """A stock `yarn` or `linear` config gives its factors, or it has none."""
        return self.factors is None or bool(self.factors.portable)

    @classmethod
    def read(cls, folder: Path) -> Self:
        record = files.read_record(folder / MANIFEST)
        try:
            for key in ("factors", "short_factors"):
                record[key] = record[key] and RopeFactors.from_dict(record[key])
            return cls(**record)
        except (KeyError, TypeError) as error:
            raise LongctxError(f"{folder / MANIFEST} is damaged. Restore it from a copy.") from error


@functools.cache
def _damaged(folder: Path, expected: tuple[tuple[str, str], ...], _stamps: tuple[Any, ...]) -> list[str]:
    return files.damaged_files(folder, dict(expected))


def _verify(folder: Path, manifest: Manifest) -> None:
    """Weights are hashed once in a process, unless they change on disk."""
    stamps = tuple((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(folder.rglob("*")))
    if broken := _damaged(folder, tuple(manifest.files.items()), stamps):
        raise LongctxError(
            f"Checkpoint {folder} is damaged: {', '.join(broken)} is missing or has changed. Restore it from a copy "
            "or, in a run, move the checkpoint folder away and it is written again from the snapshots."
        )


@dataclass(frozen=True)
class Checkpoint:
    """A longctx checkpoint, or any transformers folder or hub id seen as one."""

    source: str
    config: PreTrainedConfig
    """With the base's RoPE; the manifest's factors apply on top of it."""
    manifest: Manifest

    @classmethod
    def open(cls, source: str | Path, usual_window: int = 2048) -> Self:
        folder = Path(source)
        if (folder / MANIFEST).exists():
            manifest = Manifest.read(folder)
            _verify(folder, manifest)
            config = ModelSource.of(str(source)).config
            return cls(
                str(source),
                rope.with_positions(config, manifest.base_positions) if manifest.factors else config,
                manifest,
            )
        stored = ModelSource.of(str(source))
        if description := stored.describe():
            console.say(description)
        window = rope.window_of(stored.config) or usual_window
        return cls(str(source), stored.config, Manifest("base", window, window))

    @functools.cached_property
    def stored(self) -> ModelSource:
        return ModelSource.of(self.source)

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.stored.tokenizer()

    @property
    def digest(self) -> str:
        return files.digest(self.manifest.files or self.source)

    @property
    def verdict(self) -> Verdict | None:
        """The gate result beside this checkpoint, if it is about these very files."""
        found = Verdict.read(Path(self.source).parent) if self.manifest.files else None
        return found if found and found.checkpoint_digest == self.digest else None

    def weights(self, dtype: torch.dtype | str = "auto") -> PreTrainedModel:
        """The stock model on the CPU, without the factors."""
        model = self.stored.load(self.config, dtype)
        vocabulary.guard(model, self.tokenizer)
        return model

    def load(self, settings: RuntimeSettings | None = None, two_sets: bool = False) -> LanguageModel:
        """For scoring and decoding: frozen, on this process's device, under the long factors as it would be served."""
        settings = settings or RuntimeSettings()
        vocabulary.require_embeddings(self.tokenizer, self.config)
        model = frozen.load(self.stored, self.config, settings)
        vocabulary.guard(model.model, self.tokenizer)
        if two_sets and self.manifest.short_factors is None:
            raise LongctxError(f"{self.source} has no short factor set. The recover stage makes one.")
        if self.manifest.factors:
            model.install(self.manifest.factors, self.manifest.short_factors if two_sets else None)
        return model


def fit_generation(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, manifest: Manifest) -> None:
    """Change the model's generation settings to stop at the end of a turn, and not at the old window."""
    if (settings := getattr(model, "generation_config", None)) is None:
        return
    stated = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    if missing := sorted(set(stop_tokens(tokenizer)) - set(stated)):
        settings.eos_token_id = [token for token in (*stated, *missing) if token is not None]
        settings._from_model_config = False  # or transformers would take the config's one token again
    if manifest.factors and (settings.max_length or 0) >= manifest.base_window:
        settings.max_length = manifest.window


def save_checkpoint(
    folder: Path,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    manifest: Manifest,
    extras: Sequence[Path] = (),
    tensors: Mapping[str, dict[str, torch.Tensor]] = {},
) -> None:
    """`model.config` states the base's RoPE; the saved config has the factors composed in."""
    with files.atomic(folder) as partial, build.explained(f"write {folder}"):
        fit_generation(model, tokenizer, manifest)
        model.save_pretrained(partial, max_shard_size=SHARD_BYTES)
        tokenizer.model_max_length = manifest.window
        tokenizer.save_pretrained(partial)
        copy_side_files(tokenizer.name_or_path, manifest.parent, partial)
        if manifest.factors:
            rope.scaled_config(model.config, manifest.window, manifest.factors).save_pretrained(partial)
        for name, content in tensors.items():
            (partial / name).parent.mkdir(exist_ok=True)
            save_file(content, partial / name)
        record = asdict(manifest) | {
            "base_positions": rope.position_settings(model.config),
            "files": files.inventory(partial),
        }
        files.write_record(partial / MANIFEST, record)
        for extra in extras:
            shutil.copyfile(extra, partial / extra.name)
