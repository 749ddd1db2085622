"""What is measured, and what it is measured against."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from longctx.config.sections.runtime import RuntimeSettings
from longctx.data.corpus import Corpus
from longctx.model.language import LanguageModel
from longctx.model.spec import geometry_of
from longctx.rope import baselines
from longctx.runtime import devices
from longctx.store.checkpoint import Checkpoint
from longctx.store.result_cache import ResultCache


@dataclass(frozen=True)
class EvalModel:
    """A model as it would be served: under one set of factors at every length."""

    label: str
    checkpoint: Checkpoint
    runtime: RuntimeSettings
    crops: bool = False
    """Given more than its window, it reads only the end."""

    @property
    def window(self) -> int:
        return self.checkpoint.manifest.window

    @property
    def identity(self) -> list[Any]:
        manifest = self.checkpoint.manifest
        # Only longctx's own checkpoints list their files' sums.
        plain = [] if manifest.files else sorted(Path(self.checkpoint.source).glob("*.*"))
        factors = manifest.factors and manifest.factors.to_dict()
        return [
            self.checkpoint.digest,
            factors,
            devices.precision(self.runtime),
            *(p.stat().st_mtime_ns for p in plain),
        ]

    def load(self) -> LanguageModel:
        return self.checkpoint.load(self.runtime)

    def within(self, window: int) -> Self:
        return replace(
            self, checkpoint=replace(self.checkpoint, manifest=replace(self.checkpoint.manifest, window=window))
        )

    def under_yarn(self, target: int) -> Self:
        factors = baselines.closed_forms(geometry_of(self.checkpoint.config), target)["YaRN"]
        manifest = replace(self.checkpoint.manifest, window=target, factors=factors)
        return replace(self, label="YaRN", checkpoint=replace(self.checkpoint, manifest=manifest), crops=False)


@dataclass(frozen=True)
class EvalContext:
    base: EvalModel
    text: Corpus
    """Held-out text."""
    seed: int
    cache: ResultCache
