"""Win back short-input quality: train under the long factors, then search a short set.

Serving engines use the long set for every input, so the training is what reaches users, and the
gate is on the long set.
"""

import functools

from transformers import PreTrainedModel

from longctx.data.corpus import Corpus
from longctx.evals.perplexity import measure_perplexity, perplexity_windows
from longctx.model.language import LanguageModel
from longctx.model.spec import geometry_of
from longctx.phases import gating, objectives, searching
from longctx.phases.base import Base
from longctx.phases.workspace import Workspace
from longctx.rope.factors import RopeFactors
from longctx.runtime import devices
from longctx.search.fitness import SearchWindows
from longctx.store.checkpoint import Checkpoint
from longctx.store.verdict import Verdict


def texts(work: Workspace) -> list[Corpus]:
    return work.texts()


def _test_windows(work: Workspace, length: int) -> list[tuple[Corpus, int]]:
    return perplexity_windows([work.splits.test], length, max_windows=work.settings.perplexity_windows)


def _search_windows(work: Workspace, length: int, attention_scale: float) -> SearchWindows:
    # A config has room for one attention scale, so the short set shares the long set's.
    settings = work.settings.search.model_copy(update={"attention_scale": attention_scale})
    return searching.search_windows(work, settings, work.settings.gate, length)


def check(work: Workspace, base: Base, window: int) -> None:
    objectives.chosen(work).check(work, base, window)
    if work.settings.perplexity_windows:
        _test_windows(work, base.original_window)
    if work.settings.short_set:
        _search_windows(work, base.original_window, 1.0).batch("select", 0)
    gating.check(work, base, window)


def _short_set(work: Workspace, model: PreTrainedModel, parent: Checkpoint, long: RopeFactors) -> RopeFactors:
    windows = _search_windows(work, parent.manifest.base_window, long.attention_scale)
    problem = searching.short_problem(windows, geometry_of(parent.config), long, parent.manifest.window)
    scorer = LanguageModel(model, work.recipe.runtime).requires_grad_(False)
    return searching.search(work, functools.partial(scorer.to, devices.device()), windows, problem)


def _short_perplexity(work: Workspace, checkpoint: Checkpoint, factors: RopeFactors | None) -> float:
    model = checkpoint.load(work.recipe.runtime)
    length = checkpoint.manifest.base_window
    if factors:
        model.install(factors)
    return float(measure_perplexity(model, _test_windows(work, length), length)["perplexity"])


def _perplexity_check(work: Workspace, parent: Checkpoint) -> gating.PerplexityCheck:
    after = work.checkpoint
    long, short = after.manifest.factors, after.manifest.short_factors or after.manifest.factors
    subjects = {
        "base": (work.base, None),
        "before_long": (parent, long),
        "before_short": (parent, short),
        "after_long": (after, long),
        "after_short": (after, short),
    }

    def judge(measured: dict[str, float]) -> list[str]:
        ratio, most = measured["after_long"] / measured["base"], work.settings.max_perplexity_ratio
        return [] if ratio <= most else [f"short-input perplexity is {ratio:.3f} times the base's, above {most:g}"]

    return {name: functools.partial(_short_perplexity, work, *subject) for name, subject in subjects.items()}, judge


def run(work: Workspace, parent: Checkpoint) -> Verdict:
    settings, long = work.settings, parent.manifest.factors
    assert long is not None
    if not work.has_checkpoint:
        model = objectives.chosen(work).train(work, parent, long, parent.manifest.window)
        short = _short_set(work, model, parent, long) if settings.short_set else None
        work.save(model, work.manifest(parent, settings.train.plants_needles, short_factors=short))
        del model
    perplexities = _perplexity_check(work, parent) if settings.perplexity_windows else None
    return gating.gate(work, trained_on=settings.train.kind(parent.manifest.window), perplexities=perplexities)
