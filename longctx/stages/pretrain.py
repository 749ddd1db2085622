"""The first stage: pretrain a base, or adopt one and measure it."""

from dataclasses import replace

from longctx.data.corpus import Corpus
from longctx.data.mixture import Mixture
from longctx.errors import LongctxError
from longctx.phases import gating, training
from longctx.phases.base import Base
from longctx.phases.workspace import Workspace
from longctx.rope.geometry import rescaled_parameters
from longctx.store.verdict import Verdict


def texts(work: Workspace) -> list[Corpus]:
    return work.texts() if work.recipe.model.pretrains else []


def _mixture(work: Workspace, base: Base) -> Mixture | None:
    if not work.recipe.model.pretrains:
        return None
    settings = work.recipe.pretrain
    return training.mixture_for(work, settings.train, settings.gate, base.original_window, None)


def check(work: Workspace, base: Base, window: int) -> None:
    settings = work.recipe.pretrain
    if max(settings.train.lengths, default=0) > base.window:
        raise LongctxError(f"pretrain.train.lengths goes beyond the model's window of {base.window:,}.")
    if mixture := _mixture(work, base):
        training.check_training(work, mixture, base)
    gating.check(work, base, base.window)


def run(work: Workspace, base: Base) -> Verdict:
    recipe, mixture = work.recipe, _mixture(work, base)
    if not work.has_checkpoint:
        model = training.fit(work, base.weights, mixture, base.manifest.factors) if mixture else base.weights("auto")
        retrieval = mixture is not None and mixture.settings.plants_needles
        if base.adopted:
            manifest = work.manifest(base.adopted, retrieval, window=base.window, base_window=base.original_window)
        else:
            manifest = replace(base.manifest, trained_on_retrieval=retrieval, settings=work.stage.inputs(recipe))
        work.save(model, manifest)
        del model
    # Gates block only what longctx itself produced, and a model without RoPE is a baseline.
    produced = bool(mixture or recipe.model.drop_layers or recipe.model.kv_heads)
    gated = produced and bool(rescaled_parameters(base.config))
    return gating.gate(work, gated=gated, trained_on="full" if mixture else None)
