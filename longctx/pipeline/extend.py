"""Extend a model to a target length: search, fine-tune, gate."""

import torch

from longctx.config.recipes import extension_at
from longctx.pipeline import gating, searching, training
from longctx.pipeline.base import Base, check_extension
from longctx.pipeline.folder import target_of
from longctx.pipeline.stage import Stage
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import geometry_of
from longctx.store.checkpoint import Checkpoint
from longctx.store.verdict import Verdict


def check_search(stage: Stage, base: Base) -> None:
    target = target_of(stage.name)
    settings = extension_at(stage.recipe, target)
    check_extension(base.config, base.window, target)
    windows = searching.search_windows(stage, settings.search, settings.gate, target)
    searching.extension_problem(windows, geometry_of(base.config), base.manifest)
    for pool in ("fit", "validate", "select", "report"):
        windows.batch(pool, 0)


def check(stage: Stage, base: Base) -> None:
    target = target_of(stage.name)
    settings = extension_at(stage.recipe, target)
    check_search(stage, base)
    if settings.finetune:
        mixture = training.mixture_for(stage, settings.train, settings.gate, base.original_window, target)
        training.check_training(stage, mixture, base.config)
    gating.examination(stage, settings.gate, target)


def find_factors(stage: Stage, parent: Checkpoint) -> RopeFactors:
    target = target_of(stage.name)
    settings = extension_at(stage.recipe, target)
    windows = searching.search_windows(stage, settings.search, settings.gate, target)
    problem = searching.extension_problem(windows, geometry_of(parent.config), parent.manifest)
    return searching.search(stage, lambda: parent.load(stage.recipe.runtime), windows, problem)


def run(stage: Stage, parent: Checkpoint) -> Verdict:
    target = target_of(stage.name)
    settings, mixture = extension_at(stage.recipe, target), None
    if settings.finetune:
        mixture = training.mixture_for(stage, settings.train, settings.gate, parent.manifest.base_window, target)
    if not stage.has_checkpoint:
        factors = find_factors(stage, parent)
        model = (
            training.fit(stage, lambda: parent.weights(torch.float32), mixture, factors)
            if mixture
            else parent.weights()
        )
        retrieval = settings.finetune and training.plants_needles(settings.train)
        stage.save(model, stage.manifest(parent, retrieval, window=target, factors=factors, short_factors=None))
        del model
    return gating.gate(stage, settings.gate, trained_on=mixture.window_kind if mixture else None)
