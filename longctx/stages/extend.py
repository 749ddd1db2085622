"""Extend a model to a target length: search, train, gate."""

from longctx.data.corpus import Corpus
from longctx.model.spec import geometry_of
from longctx.phases import gating, objectives, searching
from longctx.phases.base import Base, check_extension
from longctx.phases.workspace import Workspace
from longctx.rope import baselines
from longctx.rope.factors import RopeFactors
from longctx.rope.portable import portable_start
from longctx.store.checkpoint import Checkpoint
from longctx.store.verdict import Verdict


def texts(work: Workspace) -> list[Corpus]:
    return work.texts(trains=work.settings.finetune)


def check_search(work: Workspace, base: Base) -> None:
    settings, target = work.settings, work.stage.target
    check_extension(base.config, base.window, target)
    windows = searching.search_windows(work, settings.search, settings.gate, target)
    searching.extension_problem(windows, geometry_of(base.config), base.manifest)
    for pool in ("fit", "validate", "select", "report"):
        windows.batch(pool, 0)


def check(work: Workspace, base: Base, window: int) -> None:
    check_search(work, base)
    if work.settings.finetune:
        objectives.chosen(work).check(work, base, window)
    gating.check(work, base, window)


def find_factors(work: Workspace, parent: Checkpoint) -> RopeFactors:
    if work.settings.search.space == "YaRN":
        geometry, target = geometry_of(parent.config), work.stage.target
        portable = work.settings.search.portable
        return portable_start(geometry, target) if portable else baselines.closed_forms(geometry, target)["YaRN"]
    windows = searching.search_windows(work, work.settings.search, work.settings.gate, work.stage.target)
    problem = searching.extension_problem(windows, geometry_of(parent.config), parent.manifest)
    return searching.search(work, lambda: parent.load(work.recipe.runtime), windows, problem)


def run(work: Workspace, parent: Checkpoint) -> Verdict:
    settings, target = work.settings, work.stage.target
    if not work.has_checkpoint:
        factors = find_factors(work, parent)
        model = objectives.chosen(work).train(work, parent, factors, target) if settings.finetune else parent.weights()
        retrieval = settings.finetune and settings.train.plants_needles
        work.save(model, work.manifest(parent, retrieval, window=target, factors=factors, short_factors=None))
        del model
    return gating.gate(work, trained_on=settings.train.kind(target) if settings.finetune else None)
