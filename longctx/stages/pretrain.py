"""The first stage: pretrain a base, or adopt one and measure it."""

from dataclasses import replace

from longctx.data.corpus import Corpus
from longctx.errors import LongctxError
from longctx.examples.mixture import Mixture
from longctx.phases import gating, training
from longctx.phases.base import Base
from longctx.phases.context import StageContext, Trained
from longctx.rope.geometry import rescaled_parameters
from longctx.store.verdict import Verdict


def texts(ctx: StageContext) -> list[Corpus]:
    return ctx.texts() if ctx.recipe.model.pretrains else []


def _mixture(ctx: StageContext, base: Base) -> Mixture | None:
    if not ctx.recipe.model.pretrains:
        return None
    settings = ctx.recipe.pretrain
    return training.mixture_for(ctx, settings.train, settings.gate, base.original_window, None)


def check(ctx: StageContext, base: Base, window: int) -> None:
    settings = ctx.recipe.pretrain
    if max(settings.train.lengths, default=0) > base.window:
        raise LongctxError(f"pretrain.train.lengths goes beyond the model's window of {base.window:,}.")
    if mixture := _mixture(ctx, base):
        training.check_training(ctx, mixture, base)
    gating.check(ctx, base, base.window)


def run(ctx: StageContext, base: Base) -> Verdict:
    recipe, mixture = ctx.recipe, _mixture(ctx, base)
    if not ctx.has_checkpoint:
        model = training.fit(ctx, base.weights, mixture, base.manifest.factors) if mixture else base.weights("auto")
        retrieval = mixture is not None and mixture.settings.plants_needles
        if base.adopted:
            manifest = ctx.manifest(base.adopted, retrieval, window=base.window, base_window=base.original_window)
        else:
            manifest = replace(base.manifest, trained_on_retrieval=retrieval, settings=ctx.stage.inputs(recipe))
        ctx.save(Trained(model), manifest)
        del model
    # Gates block only what longctx itself produced, and a model without RoPE is a baseline.
    produced = bool(mixture or recipe.model.drop_layers or recipe.model.kv_heads)
    gated = produced and bool(rescaled_parameters(base.config))
    return gating.gate(ctx, gated=gated, trained_on="full" if mixture else None)
