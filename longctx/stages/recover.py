"""Win back short-input quality: train under the long factors, then search a short set.

Serving engines use the long set for every input, so the training is what reaches users, and the
gate is on the long set.
"""

import functools

from transformers import PreTrainedModel

from longctx.data.corpus import Corpus
from longctx.evals.perplexity import measure_perplexity, perplexity_windows
from longctx.evals.result import Result
from longctx.model.language import LanguageModel
from longctx.model.spec import geometry_of
from longctx.phases import gating, objectives, searching
from longctx.phases.base import Base
from longctx.phases.context import StageContext
from longctx.rope.factors import RopeFactors
from longctx.runtime import devices
from longctx.search.fitness import Fitness, SearchWindows
from longctx.store.checkpoint import Checkpoint
from longctx.store.figures import Figure
from longctx.store.result_cache import ResultCache
from longctx.store.verdict import Verdict


def texts(ctx: StageContext) -> list[Corpus]:
    return ctx.texts()


def _test_windows(ctx: StageContext, length: int) -> list[tuple[Corpus, int]]:
    return perplexity_windows([ctx.splits.test], length, max_windows=ctx.settings.perplexity_windows)


def _search_windows(ctx: StageContext, length: int, attention_scale: float) -> SearchWindows:
    # A config has room for one attention scale, so the short set shares the long set's.
    settings = ctx.settings.search.model_copy(update={"attention_scale": attention_scale})
    return searching.search_windows(ctx, settings, ctx.settings.gate, length)


def check(ctx: StageContext, base: Base, window: int) -> None:
    objectives.chosen(ctx).check(ctx, base, window)
    if ctx.settings.perplexity_windows:
        _test_windows(ctx, base.original_window)
    if ctx.settings.short_set:
        _search_windows(ctx, base.original_window, 1.0).batch("select", 0)
    gating.check(ctx, base, window)


def _short_set(ctx: StageContext, model: PreTrainedModel, parent: Checkpoint, long: RopeFactors) -> RopeFactors:
    windows = _search_windows(ctx, parent.manifest.base_window, long.attention_scale)
    problem = searching.short_problem(windows, geometry_of(parent.config), long, parent.manifest.window)
    scorer = LanguageModel(model, ctx.recipe.runtime).requires_grad_(False)
    return searching.search(ctx, lambda: Fitness(scorer.to(devices.device()), windows), windows, problem)


def _short_perplexity(ctx: StageContext, checkpoint: Checkpoint, factors: RopeFactors | None) -> float:
    model = checkpoint.load(ctx.recipe.runtime)
    length = checkpoint.manifest.base_window
    if factors:
        model.install(factors)
    return float(measure_perplexity(model, _test_windows(ctx, length), length)["perplexity"])


def _recovery(ctx: StageContext, parent: Checkpoint, cache: ResultCache) -> Result:
    """Short-input perplexity of the base, and before and after this stage under each set of factors."""
    after, most = ctx.checkpoint, ctx.settings.max_perplexity_ratio
    long, short = after.manifest.factors, after.manifest.short_factors or after.manifest.factors
    models = {
        "base": (ctx.base, None),
        "before_long": (parent, long),
        "before_short": (parent, short),
        "after_long": (after, long),
        "after_short": (after, short),
    }
    key = ["recovery", after.digest, parent.digest, ctx.splits.test.fingerprint, ctx.settings.perplexity_windows]
    found = {
        name: cache.get([*key, name], functools.partial(_short_perplexity, ctx, *model))
        for name, model in models.items()
    }
    ratio = found["after_long"] / found["base"]
    figure = Figure(
        "Short-input perplexity", f"{ratio - 1:+.1%}", "", "+0.0%", f"{most - 1:+.1%} or less", ratio <= most
    )
    failure = f"short-input perplexity is {ratio:.3f} times the base's, above {most:g}"
    return Result("recovery", [found], [figure], [failure] * (ratio > most))


def run(ctx: StageContext, parent: Checkpoint) -> Verdict:
    settings, long = ctx.settings, parent.manifest.factors
    assert long is not None
    if not ctx.has_checkpoint:
        trained = objectives.chosen(ctx).train(ctx, parent, long, parent.manifest.window)
        short = _short_set(ctx, trained.model, parent, long) if settings.short_set else None
        ctx.save(trained, ctx.manifest(parent, settings.train.plants_needles, short_factors=short))
        del trained
    extras = [functools.partial(_recovery, ctx, parent)] * bool(settings.perplexity_windows)
    return gating.gate(ctx, trained_on=settings.train.kind(parent.manifest.window), extras=extras)
