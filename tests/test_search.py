import math
import random
from dataclasses import replace

import numpy as np
import pytest
from support import checkpoint_of, stock

from longctx import RopeFactors, search_factors
from longctx.config.sections.search import SearchSettings
from longctx.search import score_cache
from longctx.search.fitness import Fitness
from longctx.search.genetic import START_TOKENS
from longctx.search.run import Problem, evolve, run_search
from longctx.search.score_cache import ScoreCache

IDEAL = np.log([1, 1.3, 2.2, 4, 7, 9, 1.25])
SEEDS = [RopeFactors((8,) * 6), RopeFactors(tuple(np.geomspace(1, 8, 6))), RopeFactors((1, 1, 1, 3, 8, 8), 1.2)]
PROBLEM = Problem(8, 1.1, dict(zip(("PI", "NTK", "YaRN"), SEEDS, strict=True)), SEEDS, 2, 2)


def bowl(job):
    """A known best point, with an offset for each window."""
    gap = np.log([*job.factors.factors, job.factors.attention_scale]) - IDEAL
    loss = float(gap @ gap) + job.window % 3
    return [loss, *(2 * gap).tolist()] if job.gradient else [loss]


def recording(jobs, score=bowl):
    return ScoreCache(lambda job: jobs.append(job) or score(job))


def distance(factors):
    return np.abs(np.log([*factors.factors, factors.attention_scale]) - IDEAL).max()


def test_genetic_is_the_published_search():
    jobs = []
    generations = list(evolve(recording(jobs), PROBLEM, SearchSettings(strategy="genetic")))
    candidates = {job.factors for job in jobs}
    assert (len(generations), len(candidates), len(jobs)) == (41, 1344, 6720)
    values = np.array([candidate.factors for candidate in candidates])
    assert values.min() >= 1 and values.max() <= 10 and np.allclose(values, values.round(2))
    assert {candidate.start_tokens for candidate in candidates} == set(START_TOKENS)
    assert {candidate.attention_scale for candidate in candidates} == {1.1}
    assert generations[-1].loss < generations[0].loss


def test_memetic_finds_the_best_point_and_stops_when_validation_does():
    jobs = []
    outcome = run_search(recording(jobs), PROBLEM, SearchSettings())
    assert outcome.winner == "searched" and distance(outcome.factors) < 0.03
    assert len(outcome.history) < 20 and len(jobs) == len(set(jobs))
    assert {job.factors.start_tokens for job in jobs} == {0}
    assert set(outcome.report) == {"PI", "NTK", "YaRN", "searched"}


def test_a_fixed_attention_scale_stays_fixed():
    jobs = []
    list(evolve(recording(jobs), PROBLEM, SearchSettings(attention_scale=1.05, generations=2)))
    assert {job.factors.attention_scale for job in jobs} == {1.05}


def test_no_candidate_goes_below_a_floor_however_much_the_loss_wants_to():
    jobs, floors = [], (1, 1, 1, 8, 8, 8)
    problem = replace(PROBLEM, floors=floors, refine_steps=4)
    outcome = run_search(recording(jobs), problem, SearchSettings())
    assert np.min([job.factors.factors for job in jobs if job.pool == "fit"], axis=0)[3:].tolist() == [8, 8, 8]
    assert np.allclose(outcome.history[-1]["best"]["factors"], [1, 1.3, 2.2, 8, 8, 9], rtol=0.05)
    assert outcome.winner == "NTK"  # the floors cost so much here that a closed form is better


def test_a_pair_with_a_wild_gradient_is_calmed():
    def first_pair_moves(**settings):
        def wild(job):
            result = bowl(job)
            return [result[0], -200.0 * (-1) ** job.window, *result[2:]] if job.gradient else result

        jobs = []
        list(evolve(recording(jobs, wild), PROBLEM, SearchSettings(generations=1, windows=4, **settings)))
        return np.ptp([math.log(job.factors.factors[0]) for job in jobs if job.gradient])

    assert first_pair_moves(calm_above=3) < 0.005 and first_pair_moves() > 0.05


def test_the_best_baseline_is_refined_where_fitted_windows_favour_a_wrong_shape():
    decoy = RopeFactors((1, 1, 30, 30, 30, 30))

    def misleading(job):
        near_decoy = job.pool != "select" and job.factors.factors[2] > 15
        return [-1.0, *[0.0] * 7 * job.gradient] if near_decoy else bowl(job)

    problem = replace(PROBLEM, seeds=[*SEEDS, decoy])
    assert run_search(ScoreCache(misleading), problem, SearchSettings()).winner != "searched"
    outcome = run_search(ScoreCache(misleading), replace(problem, refine_steps=16), SearchSettings())
    assert outcome.winner == "searched"
    assert outcome.selection["refined NTK"] == pytest.approx(0.5, abs=0.01)  # the bowl's floor on these windows


def test_racing_drops_the_worst_after_one_window():
    for racing, windows in ((True, 1), (False, 4)):
        jobs = []
        list(evolve(recording(jobs), PROBLEM, SearchSettings(racing=racing, generations=0, windows=4)))
        assert sum(job.factors == SEEDS[0] for job in jobs) == windows


def test_the_winner_never_loses_to_a_closed_form_on_the_selection_windows():
    outcome = run_search(
        ScoreCache(lambda job: [0.0] if (job.pool, job.factors) == ("select", SEEDS[0]) else bowl(job)),
        PROBLEM,
        SearchSettings(),
    )
    assert (outcome.winner, outcome.factors) == ("PI", SEEDS[0])


def test_without_room_for_gradients_it_evolves_and_says_so():
    outcome = run_search(
        ScoreCache(lambda job: [] if job.gradient else bowl(job)), PROBLEM, SearchSettings(patience=10)
    )
    assert outcome.notes == ["Gradients do not fit in memory, so evolution goes on alone."]
    assert outcome.history[-1]["loss"] < outcome.history[0]["loss"]


def test_polishing_follows_the_true_loss_where_skip_windows_mislead():
    def misleading(job):
        skewed = replace(job.factors, attention_scale=job.factors.attention_scale * 1.15)
        return bowl(replace(job, factors=skewed) if job.pool in ("fit", "validate") else job)

    plain, polished = (
        run_search(ScoreCache(misleading), replace(PROBLEM, polish_steps=n), SearchSettings()) for n in (0, 16)
    )
    assert distance(polished.factors) < 0.07 < distance(plain.factors)


@pytest.mark.parametrize("strategy", ["genetic", "memetic"])
def test_a_score_that_is_not_finite_ranks_last(strategy):
    def score(job):
        return [math.nan] * len(bowl(job)) if job.factors.factors[0] > 1.05 else bowl(job)

    outcome = run_search(ScoreCache(score), PROBLEM, SearchSettings(strategy=strategy, generations=3))
    assert all(row["best"]["factors"][0] <= 1.05 for row in outcome.history) and outcome.factors.factors[0] <= 1.05


@pytest.mark.parametrize("strategy", ["genetic", "memetic"])
def test_a_resumed_search_equals_an_unbroken_one(strategy):
    settings, whole = SearchSettings(strategy=strategy, generations=3), ScoreCache(bowl)
    unbroken = run_search(whole, PROBLEM, settings)
    saved, scored = dict(list(whole.entries.items())[: len(whole.entries) // 2]), []
    remaining, state = len(whole.entries) - len(saved), random.getstate()
    resumed = run_search(ScoreCache(lambda job: scored.append(job) or bowl(job), saved), PROBLEM, settings)
    assert random.getstate() == state and len(scored) == remaining
    assert [row["best"] for row in resumed.history] == [row["best"] for row in unbroken.history]
    noisy = run_search(ScoreCache(lambda job: random.random() * 0 or bowl(job)), PROBLEM, settings)
    assert resumed.factors == unbroken.factors == noisy.factors


@pytest.mark.parametrize(("strategy", "polish"), [("genetic", 0), ("memetic", 0), ("memetic", 100)])
def test_the_time_budget_covers_the_final_comparison(strategy, polish, monkeypatch):
    ticks = iter(range(10**6))  # each score takes one second of this clock
    monkeypatch.setattr(score_cache, "perf_counter", lambda: next(ticks))
    cache, settings = (
        ScoreCache(bowl),
        SearchSettings(strategy=strategy, minutes=1.5, population=4, windows=2, patience=99),
    )
    outcome = run_search(cache, replace(PROBLEM, polish_steps=polish), settings)
    assert 75 <= cache.seconds <= 91 and outcome.winner == "searched"


def test_a_tight_budget_shrinks_the_comparison_and_still_has_a_finalist(monkeypatch):
    ticks = iter(range(0, 10**6, 10))
    monkeypatch.setattr(score_cache, "perf_counter", lambda: next(ticks))
    cache, good = ScoreCache(bowl), RopeFactors(tuple(np.exp(IDEAL[:-1])), 1.25)
    cache.charge_setup(25)
    outcome = run_search(cache, replace(PROBLEM, seeds=[good, *SEEDS]), SearchSettings(minutes=1.5))
    assert cache.seconds <= 95 and outcome.factors == good
    assert "no time to compare with PI, NTK" in outcome.notes[0] and not outcome.report


def test_a_round_on_several_processes_costs_its_slowest_job(monkeypatch):
    monkeypatch.setattr(score_cache.processes, "count", lambda: 4)
    monkeypatch.setattr(score_cache.processes, "share", lambda _, jobs: [[1.0 + at, 0] for at in range(len(jobs))])
    cache = ScoreCache(bowl)
    cache.losses(SEEDS[:2], "fit", 1)
    assert cache.seconds == 2


def test_the_search_command_resumes_and_writes_a_checkpoint(cli, tmp_path, tokenizer, books, interrupt):
    model = checkpoint_of(tmp_path / "base", stock(), tokenizer)
    (tmp_path / "seed.csv").write_text("1\n1\n2\n2\n3\n3\n4\n4\n")
    command = [
        "search",
        "--model",
        model,
        "--target",
        128,
        "--data",
        books,
        "--init-factors",
        tmp_path / "seed.csv",
        "--json",
    ]
    command += ["--set=extend.search.skip_tokens=64", "--set=extend.search.generations=2", "--out"]
    unbroken = cli(*command, tmp_path / "a").json
    assert [row["method"] for row in unbroken["results"]] == ["unscaled", "PI", "NTK", "YaRN", "searched"]
    assert all(row["interval"][0] < row["perplexity"] < row["interval"][1] for row in unbroken["results"])
    assert unbroken["windows"]["fit"] == "weighted" and unbroken["windows"]["report"] == "full"

    interrupt("b.work", "search", 45)
    assert cli(*command, tmp_path / "b").code == 130
    assert (tmp_path / "b.work" / "best-factors.json").exists() and not (tmp_path / "b").exists()
    assert cli(*command, tmp_path / "b").json["factors"] == unbroken["factors"]
    assert "already finished" in cli(*command, tmp_path / "b").err
    assert "extend.search.strategy" in cli(*command, tmp_path / "b", "--strategy", "genetic").err
    assert "already exists" in cli(*command, model).err

    measured = cli(
        "eval", "perplexity", "--ckpt", tmp_path / "a", "--data", books, "--lengths", 128, "--max-windows", 3, "--json"
    )
    assert measured.json["results"][0]["perplexity"] == pytest.approx(unbroken["results"][-1]["perplexity"], rel=1e-4)
    published = cli(*command, tmp_path / "c", "--strategy", "genetic", "--set=extend.search.generations=0").json
    assert published["windows"]["fit"] == "full" and published["history"][0]["evaluations"] == 64 * 5
    assert cli("report", "--run-dir", tmp_path / "a").code == 0


def test_slow_pairs_are_covered_on_request(tmp_path, tokenizer, books, monkeypatch):
    """In a window of 32 with theta 10,000, only the first two of eight pairs make a whole turn."""
    model, score = checkpoint_of(tmp_path / "base", stock(), tokenizer), Fitness.__call__

    def lowest_fitted(out, *overrides):
        jobs = []
        monkeypatch.setattr(Fitness, "__call__", lambda self, job: jobs.append(job) or score(self, job))
        overrides = ["extend.search.skip_tokens=64", "extend.search.generations=1", *overrides]
        search_factors(model, 128, books, tmp_path / out, overrides=overrides)
        return np.min([job.factors.factors for job in jobs if job.pool == "fit"], axis=0)

    assert lowest_fitted("free")[2] < 4
    assert (lowest_fitted("covered", "extend.search.cover_slow_pairs=true") >= 4).tolist() == [False] * 2 + [True] * 6
