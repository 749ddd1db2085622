"""A stage's search: the model, the text and the snapshots wired to `longctx.search`."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from longctx import files
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.search import SearchSettings
from longctx.errors import LongctxError
from longctx.evals import intervals
from longctx.phases.context import StageContext
from longctx.rope import baselines
from longctx.rope.exchange import read_factors
from longctx.rope.factors import RopeFactors
from longctx.rope.geometry import Geometry
from longctx.runtime import console, processes
from longctx.search.fitness import POSITION_BINS, SearchWindows
from longctx.search.portable import PortableSpace
from longctx.search.run import SEARCHED, Outcome, Problem, most_work, run_search, work_done
from longctx.search.score_cache import Score, ScoreCache
from longctx.store.checkpoint import Manifest
from longctx.store.folder import BEST_SO_FAR, SEARCH, read_search

_POLISH_STEPS = 30
_COST_GROWTH = 1.25
"""For the ETA: a score's time grows as about this power of its tokens."""


def search_windows(ctx: StageContext, settings: SearchSettings, gate: GateSettings, span: int) -> SearchWindows:
    splits = ctx.splits
    return SearchWindows(splits.validation, splits.test, ctx.prompter(gate), settings, span, ctx.recipe.seed)


def _problem(
    windows: SearchWindows, geometry: Geometry, target: int, rivals: dict[str, RopeFactors], seeds: list[RopeFactors]
) -> Problem:
    settings, scale = windows.settings, baselines.usual_scale(geometry, target)
    if settings.init_factors:
        seeds = [read_factors(Path(settings.init_factors), geometry, scale), *seeds]
    select = windows.available("select", settings.select_windows)
    report = windows.available("report", settings.report_windows)
    polish = settings.polish_steps
    if polish is None:
        polish = _POLISH_STEPS if settings.minutes and settings.confirm else 0
    estimating = settings.strategy == "memetic" and windows.kind("fit") != "full"
    polish = polish if estimating and windows.kind("polish") == "full" else 0
    refine = 2 * settings.gradient_steps if estimating and windows.kind("select") == "full" else 0
    floors = baselines.covering_floors(geometry, windows.span) if settings.cover_slow_pairs else (1,)
    return Problem(target / geometry.window, scale, rivals, seeds, select, report, windows.seed, polish, refine, floors)


def _ramp_problem(windows: SearchWindows, geometry: Geometry) -> Problem:
    """The loss of frozen weights says little about how they will train, so the search stays between two ramps."""
    if windows.settings.strategy != "memetic":
        raise LongctxError("search.space=ramp needs the memetic strategy. For genetic, set search.space=free.")
    usual, turns = baselines.smooth_ramp(geometry, windows.span), baselines.ramp_turns(geometry, windows.span)
    latest = baselines.smooth_ramp(geometry, windows.span, turns * 4 / 4.5)
    earliest = baselines.smooth_ramp(geometry, windows.span, turns * 5.2 / 4.5, headroom=1.05)
    problem = _problem(windows, geometry, windows.span, {"ramp": usual}, [usual, latest, earliest])
    return replace(problem, floors=latest.factors, ceilings=earliest.factors, polish_steps=0, refine_steps=0)


def _adapted_problem(windows: SearchWindows, geometry: Geometry, parent: Manifest) -> Problem:
    """The seeds lie far apart, and nothing holds a child near them."""
    settings, target = windows.settings, windows.span
    if settings.strategy != "memetic" or settings.portable:
        raise LongctxError("search.adaptation_steps needs the memetic strategy, and does not go with --portable.")
    usual = baselines.smooth_ramp(geometry, target)
    seeds = [usual, baselines.closed_forms(geometry, target)["YaRN"], *baselines.ramp_family(geometry, target)]
    if parent.factors:
        seeds.append(baselines.stretched(parent.factors, target / parent.window)["parent stretched in proportion"])
    problem = _problem(windows, geometry, target, {"ramp": usual}, seeds)
    return replace(problem, select_windows=settings.select_windows, report_windows=0, polish_steps=0, refine_steps=0)


def extension_problem(windows: SearchWindows, geometry: Geometry, parent: Manifest) -> Problem:
    target = windows.span
    if windows.settings.adaptation_steps:
        return _adapted_problem(windows, geometry, parent)
    if windows.settings.portable:
        if windows.settings.init_factors:
            raise LongctxError("--portable starts from YaRN, so it takes no --init-factors.")
        space = PortableSpace(geometry, target, windows.settings)
        problem = _problem(windows, geometry, target, {"YaRN": space.start}, [])
        return replace(problem, portable=space, polish_steps=0, refine_steps=0)
    if windows.settings.space == "ramp":
        return _ramp_problem(windows, geometry)
    rivals = baselines.closed_forms(geometry, target)
    seeds = [rivals[name] for name in ("PI", "NTK", "YaRN")]
    if windows.settings.strategy == "memetic":
        seeds += baselines.critical_family(geometry, target).values()
        seeds += baselines.abrupt_family(geometry, target).values()
    if parent.factors:
        seeds += baselines.stretched(parent.factors, target / parent.window).values()
    return _problem(windows, geometry, target, rivals, seeds)


def short_problem(windows: SearchWindows, geometry: Geometry, long: RopeFactors, target: int) -> Problem:
    eased = list(baselines.eased(long).values())
    return _problem(windows, geometry, target, {"unscaled": eased[0], "long set": long}, [*eased, long])


def _comparison(outcome: Outcome) -> list[dict[str, Any]]:
    """Each method's perplexity on the test windows, and its ratio to the winner's, paired by window."""
    rows = []
    for method, results in outcome.report.items():
        losses, sums, counts = np.split(np.array(results), [1, 1 + POSITION_BINS], axis=1)
        gaps = losses[:, 0] - np.array(outcome.report[SEARCHED])[:, 0]
        rows.append(
            {
                "method": method,
                "perplexity": intervals.perplexity(float(losses.mean())),
                "interval": intervals.perplexity_interval(losses[:, 0].tolist()),
                "ratio": intervals.perplexity(float(gaps.mean())),
                "ratio_interval": intervals.perplexity_interval(gaps.tolist()),
                "windows": len(results),
                "loss_by_position": np.nan_to_num(sums.sum(0), nan=700, posinf=700).tolist(),
                "tokens_by_position": counts.sum(0).tolist(),
            }
        )
    return rows


def search(ctx: StageContext, load: Callable[[], Score], windows: SearchWindows, problem: Problem) -> RopeFactors:
    """Find factors, or return those that this stage has already found."""
    if done := processes.on_main(lambda: read_search(ctx.folder)):
        return RopeFactors.from_dict(done["factors"])
    settings = windows.settings
    how = "after a short adaptation" if settings.adaptation_steps else f"on {windows.kind('fit')} windows"
    console.say(f"{ctx.stage}: {settings.strategy} search at {windows.span:,} {how}")
    fitness = load()
    final_cost = (windows.batch("select", 0).ids.numel() / windows.batch("fit", 0).ids.numel()) ** _COST_GROWTH
    total = 60 * settings.minutes if settings.minutes else most_work(problem, settings, final_cost)
    with ctx.snapshots("search").resumed() as snapshots:
        progress = snapshots.progress
        ctx.metrics.rewind("search", -1)  # the replay writes every generation again

        def after_round() -> None:
            progress.step = len(progress.state)
            done = cache.seconds if settings.minutes else work_done(cache, final_cost)
            advance(done, f"{cache.candidates} candidates")
            snapshots.safe_point()

        def record(row: dict[str, Any]) -> None:
            rows.append(row)
            figures = {
                key: row[key] for key in ("loss", "seconds", "candidates", "evaluations") if row[key] is not None
            }
            ctx.metrics.log("search", row["generation"], figures)
            best = min(rows, key=lambda each: np.inf if each["loss"] is None else each["loss"])["best"]
            processes.on_main(lambda: files.write_record(ctx.folder / BEST_SO_FAR, best))

        rows: list[dict[str, Any]] = []
        cache = ScoreCache(fitness, progress.state, after_round)
        if settings.minutes:
            cache.charge_setup(max(processes.gather(time.monotonic() - ctx.started)))
        with console.progress("search, at most", total, None) as advance:
            outcome = run_search(cache, problem, settings, record)
        snapshots.save()
    result: dict[str, Any] = {
        "strategy": settings.strategy,
        "length": windows.span,
        "factors": outcome.factors.to_dict(),
        "winner": outcome.winner,
        "baselines": {name: factors.to_dict() for name, factors in problem.baselines.items()},
        "windows": {pool: windows.kind(pool) for pool in windows.corpora},
        "positions": min(settings.confirm_positions, windows.span - 1),
        "selection": {name: loss if np.isfinite(loss) else None for name, loss in outcome.selection.items()},
        "results": _comparison(outcome),
        "history": outcome.history,
        "seconds": cache.seconds,
        "candidates": cache.candidates,
        "notes": outcome.notes,
    }
    processes.on_main(lambda: files.write_record(ctx.folder / SEARCH, result))
    scores = ", ".join(f"{row['method']} {row['perplexity']:.4g}" for row in result["results"])
    console.say(f"{ctx.stage}: kept the {outcome.winner} factors" + (f". Test perplexity: {scores}" if scores else ""))
    return outcome.factors
