"""The first stage: pretrain a base, or adopt one and measure it."""

from dataclasses import replace

from longctx.data.mixture import Mixture
from longctx.errors import LongctxError
from longctx.pipeline import gating, training
from longctx.pipeline.base import Base
from longctx.pipeline.request import stage_settings
from longctx.pipeline.stage import Stage
from longctx.rope.geometry import rescaled_parameters
from longctx.store.verdict import Verdict


def _mixture(stage: Stage, base: Base) -> Mixture | None:
    if base.adopted and not stage.recipe.model.continue_pretraining:
        return None
    settings = stage.recipe.pretrain
    return training.mixture_for(stage, settings.train, settings.gate, base.original_window, None)


def check(stage: Stage, base: Base) -> None:
    settings = stage.recipe.pretrain
    if max(settings.train.lengths, default=0) > base.window:
        raise LongctxError(f"pretrain.train.lengths goes beyond the model's window of {base.window:,}.")
    if mixture := _mixture(stage, base):
        training.check_training(stage, mixture, base.config)
    gating.examination(stage, settings.gate, base.window)


def run(stage: Stage, base: Base) -> Verdict:
    recipe, mixture = stage.recipe, _mixture(stage, base)
    if not stage.has_checkpoint:
        model = training.fit(stage, base.weights, mixture, base.manifest.factors) if mixture else base.weights("auto")
        retrieval = mixture is not None and training.plants_needles(mixture.settings)
        if base.adopted:
            manifest = stage.manifest(base.adopted, retrieval, window=base.window, base_window=base.original_window)
        else:
            manifest = replace(
                base.manifest, trained_on_retrieval=retrieval, settings=stage_settings(recipe, stage.name)
            )
        stage.save(model, manifest)
        del model
    # Gates block only what longctx itself produced, and a model without RoPE is a baseline.
    produced = bool(mixture or recipe.model.drop_layers or recipe.model.kv_heads)
    gated = produced and bool(rescaled_parameters(base.config))
    return gating.gate(stage, recipe.pretrain.gate, gated=gated, trained_on="full" if mixture else None)
