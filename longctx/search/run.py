"""A whole search: evolve, choose on windows that were not fitted, and compare on test text."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from longctx.config.schema import SearchSettings
from longctx.errors import LongctxError
from longctx.rope.factors import RopeFactors
from longctx.runtime import console
from longctx.search.genetic import genetic
from longctx.search.ledger import Job, Ledger, OutOfTime
from longctx.search.memetic import memetic, polished
from longctx.search.population import Generation

SEARCHED = "searched"
_FINALISTS = 2
_MOST_FOR_COMPARING = 0.5
_LEAST_FOR_SEARCHING = 0.3
_EVOLVING_BEFORE_POLISH = 0.25
_SCORES_WORTH_POLISHING = 10
"""A gradient step costs about three scores, and fewer than three steps gain nothing."""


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


def _fit_to_budget(ledger: Ledger, problem: Problem, budget: float) -> tuple[int, int, float]:
    """Time one true-length score. Return the selection and report windows that the budget allows, and their cost."""
    ledger.losses([*problem.baselines.values()][-1:], "select", 1)
    select, report, methods = problem.select_windows, problem.report_windows, len(problem.baselines)

    def cost() -> float:
        return ledger.seconds * (
            (methods + _FINALISTS + bool(problem.polish_steps)) * select - 1 + (methods + 1) * report
        )

    while cost() > _MOST_FOR_COMPARING * budget and (select > 1 or report > 2):
        select, report = (select - 1, report) if select > max(1, report - 2) or report <= 2 else (select, report - 1)
    return select, report, cost()


def most_evaluations(problem: Problem, settings: SearchSettings) -> int:
    """About how many scores a search takes if it does not stop early."""
    _, mutations, crossovers = settings.brood
    methods = len(problem.baselines)
    comparing = (methods + _FINALISTS) * problem.select_windows + (methods + 1) * problem.report_windows
    if settings.strategy == "genetic":
        return comparing + settings.windows * (settings.population + settings.generations * (mutations + crossovers))
    generation = settings.elites * settings.gradient_steps + 2 * (mutations + crossovers + settings.windows)
    return comparing + problem.polish_steps + 2 * len(problem.seeds) + settings.generations * generation


def evolve(ledger: Ledger, problem: Problem, settings: SearchSettings) -> Iterator[Generation]:
    with suppress(OutOfTime):
        if settings.strategy == "genetic":
            scale = settings.attention_scale or problem.usual_scale
            yield from genetic(ledger, problem.seeds, settings, problem.ratio, scale, problem.seed)
        else:
            yield from memetic(ledger, problem.seeds, settings, problem.ratio, problem.seed)


def _finalists(generations: Sequence[Generation]) -> list[RopeFactors]:
    """The best of the generations' best, with the one that time ran out on, if any."""
    ranked = sorted(generations, key=lambda each: -math.inf if math.isnan(each.loss) else each.loss)
    return list(dict.fromkeys(each.best for each in ranked))[:_FINALISTS]


def run_search(
    ledger: Ledger,
    problem: Problem,
    settings: SearchSettings,
    record: Callable[[dict[str, Any]], None] = lambda row: None,
) -> Outcome:
    """`record` is given each generation's row of the history as it ends."""
    select, report, polish, notes = problem.select_windows, problem.report_windows, problem.polish_steps, []
    end = math.inf
    if settings.minutes:
        budget = 60 * settings.minutes
        select, report, reserve = _fit_to_budget(ledger, problem, budget)
        end = max(budget - reserve, ledger.seconds + _LEAST_FOR_SEARCHING * budget)
        spare = end - ledger.seconds
        polish *= (1 - _EVOLVING_BEFORE_POLISH) * spare > _SCORES_WORTH_POLISHING * ledger.seconds
        ledger.limit = ledger.seconds + spare * (_EVOLVING_BEFORE_POLISH if polish else 1)
        if end + reserve > 1.05 * budget:
            notes.append(f"The smallest comparison takes about {reserve / 60:.1f} minutes, so the budget is overrun.")
            console.say(notes[-1])
    generations, history = [], []
    for number, generation in enumerate(evolve(ledger, problem, settings)):
        generations.append(generation)
        if generation.note:
            notes.append(generation.note)
            console.say(generation.note)
        loss = generation.loss if math.isfinite(generation.loss) else None
        counts = {"seconds": ledger.seconds, "candidates": ledger.candidates, "evaluations": ledger.evaluations}
        history.append({"generation": number, "loss": loss, **counts, "best": generation.best.to_dict()})
        record(history[-1])
    if not generations:
        notes.append("Time ran out in the first generation, so only the closed forms were compared.")
    ledger.limit = math.inf

    entrants = {**problem.baselines, **{f"finalist {i}": each for i, each in enumerate(_finalists(generations), 1)}}
    before = ledger.seconds
    selection = dict(zip(entrants, ledger.losses(list(entrants.values()), "select", select), strict=True))
    if polish:
        ledger.limit = end + ledger.seconds - before  # the selection's time was already set aside
        found = polished(ledger, entrants[min(selection, key=selection.__getitem__)], settings, problem.ratio, polish)
        ledger.limit = math.inf
        for factors in found:
            entrants["polished"], (selection["polished"],) = factors, ledger.losses(found, "select", select)
        if not found:
            notes.append(
                "No gradient step at true length fitted in the memory and time, so the finalists stand as they are."
            )
    name = min(selection, key=selection.__getitem__)
    if not math.isfinite(selection[name]):
        raise LongctxError("No factors gave a finite loss. Try --set runtime.precision=fp32.")
    methods = {**problem.baselines, SEARCHED: entrants[name]}
    results = ledger.run([Job(factors, "report", window) for factors in methods.values() for window in range(report)])
    table = {method: results[at * report : (at + 1) * report] for at, method in enumerate(methods)} if report else {}
    return Outcome(entrants[name], name if name in problem.baselines else SEARCHED, history, selection, table, notes)
