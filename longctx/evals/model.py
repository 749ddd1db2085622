"""What is measured, and what it is measured against."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from longctx.config.sections.runtime import RuntimeSettings
from longctx.data.corpus import Corpus
from longctx.model.branches import Spans
from longctx.model.decode import Decoder
from longctx.model.language import LanguageModel
from longctx.model.saved_prefill import SavedPrefill
from longctx.model.spec import geometry_of
from longctx.rope import baselines
from longctx.runtime import devices, processes
from longctx.store.checkpoint import Checkpoint
from longctx.store.result_cache import ResultCache

_SNAPSHOTS_A_PREFILL_SAVE = 10
"""A cache is far larger than a snapshot, so it is saved this many times more seldom."""


@dataclass(frozen=True)
class EvalModel:
    """A model as it would be served: under one set of factors at every length."""

    label: str
    checkpoint: Checkpoint
    runtime: RuntimeSettings
    crops: bool = False
    """Given more than its window, it reads only the end."""
    prefills: Path | None = None
    """Where a slow prefill is saved as it goes."""
    two_sets: bool = False
    """Unlike a serving engine, it takes the short factors inside the base's window."""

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
            devices.chosen_precision(self.runtime),
            *["4bit"] * (self.runtime.frozen_weights == "4bit"),
            *["two sets"] * self.two_sets,
            *(p.stat().st_mtime_ns for p in plain),
        ]

    def reads(self, length: int) -> int:
        """How many tokens it reads of a prompt this long."""
        return min(length, self.window) if self.crops else length

    def cropping(self) -> Self:
        return replace(self, crops=True)

    def load(self) -> LanguageModel:
        return self.checkpoint.load(self.runtime, self.two_sets)

    def decoder(self) -> Decoder:
        if self.prefills is None:
            return Decoder(self.load())
        own, every = self.prefills / str(processes.state().process_index), self.runtime.save_every_seconds
        return Decoder(self.load(), SavedPrefill(own, self.identity, _SNAPSHOTS_A_PREFILL_SAVE * every))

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
    """What all of a gate's measurements share."""

    base: EvalModel
    text: Corpus
    """Held-out text."""
    seed: int
    cache: ResultCache

    def key(self, model: EvalModel, length: int) -> list[Any]:
        """What any cached result of this model at this length depends on."""
        text = [self.text.fingerprint, len(self.text)]
        return [model.identity, length, model.reads(length), self.base.window, text, self.seed]


def cropped(ids: np.ndarray, head: int, cut: int) -> torch.Tensor:
    """Without the `cut` tokens that follow the first `head`, which are any BOS or a chat template's opening."""
    return torch.from_numpy(np.concatenate([ids[:head], ids[head + max(cut, 0) :]]))


def cropped_spans(spans: Spans, head: int, cut: int) -> Spans:
    """Where the spans lie once the tokens are `cropped`."""
    return tuple((max(head, low - cut), high - cut) for low, high in spans if high - cut > head)
