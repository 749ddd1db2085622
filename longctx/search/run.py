"""A whole search: evolve, choose on windows that were not fitted, and compare on test text."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from longctx.config.sections.search import SearchSettings
from longctx.errors import LongctxError
from longctx.rope.factors import RopeFactors
from longctx.runtime import console
from longctx.search.genetic import genetic
from longctx.search.memetic import Bounds, descended, memetic
from longctx.search.population import Generation
from longctx.search.portable import PortableSpace, portable
from longctx.search.score_cache import OutOfTime, ScoreCache, ScoreRequest

SEARCHED = "searched"
FREE = "free factors"
_MOST_FOR_FREEING = 0.1
_FINALISTS = 2
_MOST_FOR_COMPARING = 0.5
_EVOLVING_BEFORE_POLISH = 0.25
_MOST_FOR_REFINING = 0.6
_GRADIENT_COST = 3
"""In scores of the same window."""
_SCORES_WORTH_POLISHING = 10
"""Fewer than three steps gain nothing."""


@dataclass(frozen=True)
class Problem:
    ratio: float
    usual_scale: float
    baselines: Mapping[str, RopeFactors]
    """The winner never loses to these on the selection windows."""
    seeds: Sequence[RopeFactors]
    select_windows: int
    report_windows: int
    seed: int = 0
    polish_steps: int = 0
    refine_steps: int = 0
    """Steps on skip windows from the best baseline, in place of polishing. Such windows can rank unlike shapes
    wrongly, and so lead evolution astray, while their gradient stays sound."""
    floors: Sequence[float] = (1,)
    ceilings: Sequence[float] = (math.inf,)
    portable: PortableSpace | None = None

    @classmethod
    def like(cls, settings: SearchSettings, refines: bool) -> Self:
        """A problem with as many seeds and baselines as these settings will have, for counting its work beforehand."""
        seeds, baselines = (3, 1) if settings.space == "ramp" else (13, 4)
        one, steps = RopeFactors.identity(1), 2 * settings.gradient_steps * refines
        counts = (settings.select_windows, settings.report_windows, 0, settings.polish_steps or 0, steps)
        return cls(1, 1, dict.fromkeys(map(str, range(baselines)), one), [one] * seeds, *counts)

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.ratio, self.floors, self.ceilings)


@dataclass(frozen=True)
class Outcome:
    factors: RopeFactors
    winner: str
    """`searched`, or the baseline that no candidate beat."""
    history: list[dict[str, Any]]
    selection: dict[str, float]
    report: dict[str, list[list[float]]]
    """For each method, its result on each test window."""
    notes: list[str]


def _comparing(problem: Problem) -> int:
    """Scores spent on choosing the winner and on the table."""
    entrants = len(problem.baselines) + _FINALISTS + bool(problem.polish_steps)
    return entrants * problem.select_windows + (len(problem.baselines) + 1) * problem.report_windows


def _smaller(problem: Problem) -> Problem | None:
    """The comparison with its least useful part taken away. The last baseline is the strongest, and stays."""
    if problem.select_windows > 1:
        return replace(problem, select_windows=problem.select_windows - 1)
    if problem.report_windows > 2:  # an interval needs two
        return replace(problem, report_windows=problem.report_windows - 1)
    if len(problem.baselines) > 1:
        return replace(problem, baselines=dict(list(problem.baselines.items())[1:]))
    return replace(problem, report_windows=0) if problem.report_windows else None


def _within_budget(
    cache: ScoreCache, problem: Problem, budget: float, note: Callable[[str], None]
) -> tuple[Problem, float]:
    """Time one true-length score, shrink the comparison to fit, and return the seconds left for searching."""
    before, wanted = cache.seconds, problem
    cache.losses([*problem.baselines.values()][-1:], "select", 1)
    score = cache.seconds - before
    budget -= before
    while score * _comparing(problem) > _MOST_FOR_COMPARING * budget and (smaller := _smaller(problem)):
        problem = smaller
    if dropped := [name for name in wanted.baselines if name not in problem.baselines]:
        note(f"There is no time to compare with {', '.join(dropped)} at true length.")
    if wanted.report_windows and not problem.report_windows:
        note("There is no time for the table on test text. longctx eval perplexity measures the result.")
    spare = budget - score * _comparing(problem)
    if spare < 0:
        note(
            f"Starting and the smallest comparison take {(before + budget - spare) / 60:.1f} minutes, over the budget."
        )
    worthwhile = (1 - _EVOLVING_BEFORE_POLISH) * spare > _SCORES_WORTH_POLISHING * score
    return problem if worthwhile else replace(problem, polish_steps=0), spare


def work_done(cache: ScoreCache, final_cost: float) -> float:
    """In scores of a fitted window. One of a final window, which may be much longer, counts as `final_cost`."""
    return sum(
        (1 if request.pool in ("fit", "validate") else final_cost) * (_GRADIENT_COST if request.gradient else 1)
        for request in cache.requests.values()
    )


def _steps_to_free(settings: SearchSettings) -> int:
    return max(2 * settings.gradient_steps, 1)


def most_work(problem: Problem, settings: SearchSettings, final_cost: float) -> float:
    """About what `work_done` comes to if the search does not stop early."""
    _, mutations, crossovers = settings.brood
    comparing = _comparing(problem) * final_cost
    if problem.portable:
        freeing = _GRADIENT_COST * _steps_to_free(settings) + final_cost * (
            problem.select_windows + problem.report_windows
        )
        return comparing + freeing + settings.windows * (2 + 6 * settings.generations)
    if settings.strategy == "genetic":
        return comparing + settings.windows * (settings.population + settings.generations * (mutations + crossovers))
    steps = problem.polish_steps * final_cost or problem.refine_steps
    steps += settings.generations * settings.elites * settings.descent_steps
    racing = 2 * len(problem.seeds) + 2 * settings.generations * (mutations + crossovers + settings.windows)
    return comparing + _GRADIENT_COST * steps + racing


def evolve(cache: ScoreCache, problem: Problem, settings: SearchSettings) -> Iterator[Generation]:
    with suppress(OutOfTime):
        if problem.portable:
            yield from portable(cache, problem.portable)
        elif settings.strategy == "genetic":
            scale = settings.attention_scale or problem.usual_scale
            yield from genetic(cache, problem.seeds, settings, problem.ratio, scale, problem.seed)
        else:
            yield from memetic(cache, problem.seeds, settings, problem.bounds, problem.seed)


def _finalists(generations: Sequence[Generation], count: int) -> dict[str, RopeFactors]:
    """The best of the generations' best, with the one that time ran out on, if any."""
    ranked = sorted(generations, key=lambda each: -math.inf if math.isnan(each.loss) else each.loss)
    best = list(dict.fromkeys(each.best for each in ranked))[:count]
    return {f"finalist {place}": each for place, each in enumerate(best, 1)}


def _selection(cache: ScoreCache, entrants: Mapping[str, RopeFactors], windows: int) -> dict[str, float]:
    return dict(zip(entrants, cache.losses(list(entrants.values()), "select", windows), strict=True))


def _leader(selection: Mapping[str, float]) -> str:
    return min(selection, key=selection.__getitem__)


def _cost_of_portability(costs: Sequence[float]) -> str:
    if not costs or not math.isfinite(costs[0]):
        return "No gradient step fitted in the memory and time, so the cost of --portable is not measured."
    return (
        f"What --portable costs: perplexity on held-out windows is {math.expm1(costs[0]):+.1%} against free factors "
        "found by gradient steps from these, before any training."
    )


def run_search(
    cache: ScoreCache,
    problem: Problem,
    settings: SearchSettings,
    record: Callable[[dict[str, Any]], None] = lambda row: None,
) -> Outcome:
    """`record` is given each generation's row of the history as it ends."""
    notes, generations, history, spare = list[str](), list[Generation](), list[dict[str, Any]](), math.inf

    def note(text: str) -> None:
        notes.append(text)
        console.say(text)

    if settings.minutes:
        problem, spare = _within_budget(cache, problem, 60 * settings.minutes, note)
    select, report, refined = problem.select_windows, problem.report_windows, dict[str, RopeFactors]()
    if problem.refine_steps and not problem.polish_steps:
        name, started = _leader(_selection(cache, problem.baselines, select)), cache.seconds
        with cache.allowing(spare * _MOST_FOR_REFINING):
            found = descended(
                cache, problem.baselines[name], settings, problem.bounds, "fit", problem.refine_steps, 0.5
            )
        refined, spare = {f"refined {name}": each for each in found}, spare - (cache.seconds - started)
    started = cache.seconds
    with cache.allowing(spare * (_EVOLVING_BEFORE_POLISH if problem.polish_steps else 1)):
        for number, generation in enumerate(evolve(cache, problem, settings)):
            generations.append(generation)
            if generation.note:
                note(generation.note)
            loss = generation.loss if math.isfinite(generation.loss) else None
            counts = {
                "seconds": cache.seconds,
                "candidates": cache.candidates,
                "evaluations": cache.evaluations,
            }
            history.append({"generation": number, "loss": loss, **counts, "best": generation.best.to_dict()})
            record(history[-1])
    spare -= cache.seconds - started
    if not generations:
        best = cache.best_so_far()
        generations = [Generation(best, math.nan)] if best else []
        note(
            "Time ran out in the first generation" + (", so its best seed goes on." if best else ", before any score.")
        )

    entrants = {**problem.baselines, **refined, **_finalists(generations, _FINALISTS - len(refined))}
    selection = _selection(cache, entrants, select)
    if problem.polish_steps:
        with cache.allowing(spare):
            leader = entrants[_leader(selection)]
            found = descended(cache, leader, settings, problem.bounds, "polish", problem.polish_steps, 1)
        if found:
            entrants["polished"] = found[0]
            selection = _selection(cache, entrants, select)
        else:
            note("No gradient step at true length fitted in the memory and time, so the finalists stand as they are.")
    name = _leader(selection)
    if not math.isfinite(selection[name]):
        raise LongctxError("No factors gave a finite loss. Try --set runtime.precision=fp32.")
    methods = {**problem.baselines, SEARCHED: entrants[name]}
    if problem.portable:
        with cache.allowing(max(spare, 0) + (60 * (settings.minutes or 0)) * _MOST_FOR_FREEING):
            freed = descended(cache, entrants[name], settings, problem.bounds, "fit", _steps_to_free(settings), 1)
        methods |= dict(zip([FREE], freed, strict=False))
        costs = [selection[name] - loss for loss in cache.losses(freed, "select", select)]
        note(_cost_of_portability(costs))
    results = cache.run(
        [ScoreRequest(factors, "report", window) for factors in methods.values() for window in range(report)]
    )
    table = {method: results[at * report : (at + 1) * report] for at, method in enumerate(methods)} if report else {}
    return Outcome(entrants[name], name if name in problem.baselines else SEARCHED, history, selection, table, notes)
