"""Win back short-input quality: fine-tune under the long factors, then search a short set.

Serving engines use the long set for every input, so the fine-tune is what reaches users, and the
gate is on the long set.
"""

import functools

import torch

from longctx.data.corpus import Corpus
from longctx.evals.perplexity import measure_perplexity, perplexity_windows
from longctx.model.language import LanguageModel
from longctx.pipeline import gating, searching, training
from longctx.pipeline.base import Base
from longctx.pipeline.fitness import SearchWindows
from longctx.pipeline.folder import CHECKPOINT
from longctx.pipeline.stage import Stage
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import geometry_of
from longctx.runtime import devices
from longctx.store.checkpoint import Checkpoint
from longctx.store.verdict import Verdict


def _test_windows(stage: Stage, length: int) -> list[tuple[Corpus, int]]:
    return perplexity_windows([stage.splits.test], length, max_windows=stage.recipe.recover.perplexity_windows)


def _search_windows(stage: Stage, length: int, attention_scale: float) -> SearchWindows:
    # A config has room for one attention scale, so the short set shares the long set's.
    settings = stage.recipe.recover.search.model_copy(update={"attention_scale": attention_scale})
    return searching.search_windows(stage, settings, stage.recipe.recover.gate, length)


def check(stage: Stage, base: Base, window: int) -> None:
    settings = stage.recipe.recover
    mixture = training.mixture_for(stage, settings.train, settings.gate, base.original_window, window)
    training.check_training(stage, mixture, base.config)
    _test_windows(stage, base.original_window)
    _search_windows(stage, base.original_window, 1.0).batch("select", 0)
    gating.examination(stage, settings.gate, window)


def _short_perplexity(stage: Stage, checkpoint: Checkpoint, factors: RopeFactors | None) -> float:
    model, length = checkpoint.load(stage.recipe.runtime), checkpoint.manifest.base_window
    if factors:
        model.install(factors)
    return float(measure_perplexity(model, _test_windows(stage, length), length)["perplexity"])


def run(stage: Stage, parent: Checkpoint) -> Verdict:
    settings, before, long = stage.recipe.recover, parent.manifest, parent.manifest.factors
    assert long is not None
    mixture = training.mixture_for(stage, settings.train, settings.gate, before.base_window, before.window)
    if not stage.has_checkpoint:
        model = training.fit(stage, lambda: parent.weights(torch.float32), mixture, long)
        windows = _search_windows(stage, before.base_window, long.attention_scale)
        problem = searching.short_problem(windows, geometry_of(parent.config), long, before.window)
        scorer = LanguageModel(model, stage.recipe.runtime).requires_grad_(False)
        short = searching.search(stage, functools.partial(scorer.to, devices.device()), windows, problem)
        stage.save(model, stage.manifest(parent, training.plants_needles(settings.train), short_factors=short))
        del model, scorer

    after, short_set = stage.checkpoint, stage.checkpoint.manifest.short_factors
    subjects = {
        "base": (Checkpoint.open(stage.folder.parent / "pretrain" / CHECKPOINT), None),
        "before_long": (parent, long),
        "before_short": (parent, short_set),
        "after_long": (after, long),
        "after_short": (after, short_set),
    }

    def judge(measured: dict[str, float]) -> list[str]:
        ratio, most = measured["after_long"] / measured["base"], settings.max_perplexity_ratio
        return [] if ratio <= most else [f"short-input perplexity is {ratio:.3f} times the base's, above {most:g}"]

    measures = {name: functools.partial(_short_perplexity, stage, *subject) for name, subject in subjects.items()}
    return gating.gate(stage, settings.gate, trained_on=mixture.window_kind, perplexities=measures, judge=judge)
