"""What a stage works with, and how it writes its checkpoint."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from longctx import files
from longctx.config.schema import Recipe
from longctx.config.sections.gate import GateSettings
from longctx.config.stage import PRETRAIN, Stage
from longctx.config.suites import load_suite
from longctx.data.corpus import Corpus
from longctx.data.splits import Splits
from longctx.examples.needles import Prompter
from longctx.metrics import Metrics
from longctx.runtime import devices, processes
from longctx.store.checkpoint import Checkpoint, Manifest, save_checkpoint
from longctx.store.folder import CHECKPOINT, STATE
from longctx.store.snapshots import Snapshots
from longctx.store.verdict import VERDICT


class Trained(NamedTuple):
    model: PreTrainedModel
    tensors: Mapping[str, dict[str, Tensor]] = {}
    """More files for the checkpoint, by name."""


@dataclass
class StageContext:
    stage: Stage
    folder: Path
    recipe: Recipe
    splits: Splits
    metrics: Metrics = field(default_factory=Metrics)
    started: float = field(default_factory=time.monotonic)
    seconds_before: float = 0
    """What the stage had taken when it was last stopped."""

    @property
    def seconds(self) -> float:
        return self.seconds_before + time.monotonic() - self.started

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.splits.tokenizer

    @property
    def label(self) -> str:
        return self.stage.label(self.recipe.model.pretrains)

    @property
    def settings(self) -> Any:
        return self.stage.settings(self.recipe)

    @property
    def seed(self) -> int:
        """Each stage has its own order of text, so that a later one does not first see an earlier one's again."""
        return int.from_bytes(f"{self.recipe.seed}/{self.stage}".encode())

    def texts(self, trains: bool = True) -> list[Corpus]:
        return [self.splits.validation, self.splits.test, *([self.splits.train] if trains else [])]

    @cached_property
    def base(self) -> Checkpoint:
        """The run's first checkpoint."""
        return Checkpoint.open(self.folder.parent / PRETRAIN.name / CHECKPOINT)

    @property
    def has_checkpoint(self) -> bool:
        return processes.on_main((self.folder / CHECKPOINT).exists)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint.open(self.folder / CHECKPOINT)

    def prompter(self, gate: GateSettings) -> Prompter:
        """Search and training plant the same kind of needle that the gate will ask for."""
        return Prompter(self.tokenizer, load_suite(gate.suite), gate.chat)

    def snapshots(self, phase: str) -> Snapshots:
        runtime = self.recipe.runtime
        return Snapshots(self.folder / STATE, phase, devices.new_accelerator(runtime), runtime)

    def manifest(self, parent: Checkpoint, retrieval: bool = False, **changes: Any) -> Manifest:
        """The parent's manifest, moved on by this stage."""
        before, verdict = parent.manifest, parent.verdict
        step = {"stage": before.stage, "window": before.window, "source": None if before.files else parent.source}
        step |= verdict.lineage_entry() if verdict else {}
        moved = replace(before, stage=self.stage.name, parent=parent.source, lineage=[*before.lineage, step])
        retrieval = retrieval or before.trained_on_retrieval
        return replace(moved, trained_on_retrieval=retrieval, settings=self.stage.inputs(self.recipe), **changes)

    def save(self, trained: Trained, manifest: Manifest) -> None:
        processes.on_main(lambda: files.remove(self.folder / VERDICT))  # it would be about other weights
        processes.on_main(
            lambda: save_checkpoint(
                self.folder / CHECKPOINT, trained.model, self.tokenizer, manifest, (), trained.tensors
            )
        )
