"""Extend a model to a target length: search, train, gate."""

from longctx.data.corpus import Corpus
from longctx.errors import LongctxError
from longctx.model.spec import geometry_of
from longctx.phases import distilling, gating, objectives, searching
from longctx.phases.base import Base, check_extension
from longctx.phases.context import StageContext, Trained
from longctx.rope import baselines
from longctx.rope.factors import RopeFactors
from longctx.rope.portable import portable_start
from longctx.search.fitness import Fitness
from longctx.store.checkpoint import Checkpoint
from longctx.store.verdict import Verdict


def texts(ctx: StageContext) -> list[Corpus]:
    return ctx.texts(trains=ctx.settings.finetune)


def check_search(ctx: StageContext, base: Base, distils: bool = False) -> None:
    settings, target = ctx.settings, ctx.stage.target
    if settings.search.adaptation_steps and not distils:
        raise LongctxError("search.adaptation_steps works only in a run whose stage goes on to distil. Set it to 0.")
    check_extension(base.config, base.window, target)
    windows = searching.search_windows(ctx, settings.search, settings.gate, target)
    searching.extension_problem(windows, geometry_of(base.config), base.manifest)
    for pool in ("fit", "validate", "select", "report"):
        windows.batch(pool, 0)


def check(ctx: StageContext, base: Base, window: int) -> None:
    check_search(ctx, base, ctx.settings.finetune and ctx.settings.train.objective == "distil")
    if ctx.settings.finetune:
        objectives.chosen(ctx).check(ctx, base, window)
    gating.check(ctx, base, window)


def find_factors(ctx: StageContext, parent: Checkpoint) -> RopeFactors:
    if ctx.settings.search.space == "YaRN":
        geometry, target = geometry_of(parent.config), ctx.stage.target
        portable = ctx.settings.search.portable
        return portable_start(geometry, target) if portable else baselines.closed_forms(geometry, target)["YaRN"]
    windows = searching.search_windows(ctx, ctx.settings.search, ctx.settings.gate, ctx.stage.target)
    problem = searching.extension_problem(windows, geometry_of(parent.config), parent.manifest)
    if ctx.settings.search.adaptation_steps:
        return searching.search(ctx, lambda: distilling.adapted_fitness(ctx, parent), windows, problem)
    return searching.search(ctx, lambda: Fitness(parent.load(ctx.recipe.runtime), windows), windows, problem)


def run(ctx: StageContext, parent: Checkpoint) -> Verdict:
    settings, target = ctx.settings, ctx.stage.target
    if not ctx.has_checkpoint:
        factors = find_factors(ctx, parent)
        trained = (
            objectives.chosen(ctx).train(ctx, parent, factors, target)
            if settings.finetune
            else Trained(parent.weights())
        )
        retrieval = settings.finetune and settings.train.plants_needles
        ctx.save(trained, ctx.manifest(parent, retrieval, window=target, factors=factors, short_factors=None))
        del trained
    return gating.gate(ctx, trained_on=settings.train.kind(target) if settings.finetune else None)
