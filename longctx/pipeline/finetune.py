"""Fine-tune on conversations, and check that the long window survived it."""

import copy
from dataclasses import replace
from pathlib import Path

import torch

from longctx import files
from longctx.data.mixture import Mixture
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.pipeline import gating, training
from longctx.pipeline.base import Base
from longctx.pipeline.stage import Stage
from longctx.store.checkpoint import Checkpoint
from longctx.store.verdict import Verdict


def _with_template(stage: Stage) -> Stage:
    if template := stage.recipe.finetune.chat_template:
        stage = replace(stage, splits=copy.copy(stage.splits))
        stage.splits.tokenizer = copy.deepcopy(stage.tokenizer)
        stage.tokenizer.chat_template = files.read_text(Path(template))
    return stage


def conversations(stage: Stage) -> Splits:
    settings = stage.recipe.finetune
    if settings.data is None:
        raise LongctxError("The finetune stage needs conversations. Name them with --set finetune.data=FILE.")
    source = {"source": settings.data, "column": settings.column, "subset": None, "split": None}
    return Splits(stage.recipe.data.model_copy(update=source), _with_template(stage).tokenizer, chat=True)


def _mixture(stage: Stage, base_window: int, window: int) -> Mixture:
    settings, target = stage.recipe.finetune, window if window > base_window else None
    return training.mixture_for(stage, settings.train, settings.gate, base_window, target, conversations(stage).train)


def check(stage: Stage, base: Base, window: int) -> None:
    stage = _with_template(stage)
    mixture = _mixture(stage, base.original_window, window)
    training.check_training(stage, mixture, base.config)
    conversations(stage).validation.require(max(mixture.lengths), "a validation window")
    gating.examination(stage, stage.recipe.finetune.gate, window)


def run(stage: Stage, parent: Checkpoint) -> Verdict:
    stage, before = _with_template(stage), parent.manifest
    mixture = _mixture(stage, before.base_window, before.window)
    if not stage.has_checkpoint:
        held_out = conversations(stage).validation
        model = training.fit(stage, lambda: parent.weights(torch.float32), mixture, before.factors, held_out)
        # The short set was searched for the weights as they were, so it is not carried over.
        stage.save(model, stage.manifest(parent, mixture.short_share < 1, short_factors=None))
        del model
    return gating.gate(stage, stage.recipe.finetune.gate, trained_on=mixture.window_kind)
