"""What the search costs and what it finds. BOOKS has train/, validation/ and test/ folders.

python benchmarks/search.py small BOOKS              memetic against genetic, each ingredient, and the plot
python benchmarks/search.py ranking BOOKS            how skip windows rank candidates, against true length
python benchmarks/search.py held-out BOOKS --ckpt C  a searched checkpoint against the closed forms
python benchmarks/search.py skips BOOKS --ckpt C     fine-tuning by plain and by weighted skips
python benchmarks/search.py whole-job BOOKS --ckpt RUN   a finished run against its unscaled base and YaRN
"""

import argparse
import functools
import statistics
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import hardware, print_table
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import longctx
from longctx.config.sections.data import DataSettings
from longctx.config.sections.search import SearchSettings
from longctx.config.suites import load_suite
from longctx.data.splits import Splits
from longctx.evals import retrieval
from longctx.evals.perplexity import measure_perplexity, perplexity_windows
from longctx.examples.mixture import Mixture
from longctx.examples.needles import Prompter
from longctx.model.decode import Decoder
from longctx.model.language import LanguageModel
from longctx.model.spec import geometry_of
from longctx.phases.searching import extension_problem
from longctx.rope.baselines import closed_forms, critical_family, usual_scale
from longctx.search.fitness import Fitness, SearchWindows
from longctx.search.run import evolve
from longctx.search.score_cache import ScoreCache
from longctx.store.outcome import resolve_checkpoint
from longctx.train.next_token import train

WINDOW, TARGET, SEEDS = 128, 1024, (0, 1, 2)
SMALL = {
    "model.window": WINDOW,
    "model.config": {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4},
    "pretrain.train": {"steps": 500, "batch_rows": 16, "lr": 3e-3},
}
MEMETIC = {"positions": 256, "windows": 3, "generations": 8}
TAIL = {"window": "weighted", "skip_chunks": 8, "skip_layout": "tail"}


class Experiment:
    """A checkpoint, the books in its tokens, and one target length."""

    def __init__(self, source: str | Path, books: str, target: int | None = None) -> None:
        self.checkpoint = longctx.Checkpoint.open(resolve_checkpoint(source))
        self.target = target or self.checkpoint.manifest.window
        self.model, self.geometry = self.checkpoint.load(), geometry_of(self.checkpoint.config)
        self.splits = Splits(DataSettings(source=books), self.checkpoint.tokenizer)
        self.prompter = Prompter(self.checkpoint.tokenizer, load_suite("passkey"))

    def windows(self, settings: SearchSettings, seed: int) -> SearchWindows:
        return SearchWindows(self.splits.validation, self.splits.test, self.prompter, settings, self.target, seed)

    def perplexity(self, factors: longctx.RopeFactors, count: int) -> float:
        """Every token of `count` test windows, from each book's second window on."""
        books = len(self.splits.test.starts) - 1
        self.model.install(factors)
        windows = perplexity_windows([self.splits.test], self.target)[books : books + count]
        return measure_perplexity(self.model, windows, self.target)["perplexity"]

    def passkey(self, factors: longctx.RopeFactors, trials: int, in_text: bool) -> str:
        self.model.install(factors)
        evaluator, done = retrieval.Evaluator(self.prompter, 0, self.splits.test if in_text else None), []
        evaluator.run_all(Decoder(self.model), retrieval.plan_trials(self.prompter.suite, [self.target], trials), done)
        return f"{retrieval.tally(done)[0][0]['correct']}/{trials}"


def small_llama(args: argparse.Namespace) -> Experiment:
    args.work.mkdir(parents=True, exist_ok=True)
    (args.work / "empty.toml").touch()
    options = {"data": args.books, "run_dir": args.work / "small", "overrides": SMALL}
    # It learns from books alone, so it is not expected to retrieve.
    longctx.run(args.work / "empty.toml", accept_failed_gate=["pretrain"], **options)
    return Experiment(args.work / "small", args.books, TARGET)


def timeline(
    experiment: Experiment, seed: int, few_seeds: bool = False, **settings: object
) -> list[tuple[float, longctx.RopeFactors]]:
    """The wall time at the end of each generation, and the best candidate so far by the search's own scores."""
    started, chosen, points = time.perf_counter(), SearchSettings.model_validate(settings), []
    windows = experiment.windows(chosen, seed)
    problem = extension_problem(windows, experiment.geometry, experiment.checkpoint.manifest)
    problem, best = replace(problem, seeds=problem.seeds[:3]) if few_seeds else problem, None
    for generation in evolve(ScoreCache(Fitness(experiment.model, windows)), problem, chosen):
        best = min(best or generation, generation, key=lambda each: each.loss)
        points.append((time.perf_counter() - started, best.best))
    return points


def small(args: argparse.Namespace) -> None:
    experiment = small_llama(args)
    held_out = functools.cache(lambda factors: experiment.perplexity(factors, 18))
    variants = {
        "genetic": {"strategy": "genetic"},
        "memetic": MEMETIC,
        "attention scale fixed, as in genetic": MEMETIC | {"attention_scale": usual_scale(experiment.geometry, TARGET)},
        "no gradient steps": MEMETIC | {"gradient_steps": 0},
        "no racing": MEMETIC | {"racing": False},
        "seeds PI, NTK and YaRN only": MEMETIC | {"few_seeds": True},
        "every position scored": MEMETIC | {"positions": None},
        "weighted skips of 256 tokens": MEMETIC | TAIL | {"skip_tokens": 256, "positions": None},
    }
    curves, rows = {}, []
    for name, settings in variants.items():
        curves[name] = [[(at, held_out(best)) for at, best in timeline(experiment, seed, **settings)] for seed in SEEDS]
        reached = [
            next((at for at, value in curve if value <= reference[-1][1]), np.inf) / reference[-1][0]
            for curve, reference in zip(curves[name], curves["genetic"], strict=True)
        ]
        seconds, final = (statistics.median(curve[-1][column] for curve in curves[name]) for column in (0, 1))
        shares = [
            f"1/{1 / share:.0f}" if share < np.inf else "never" for share in (statistics.median(reached), *reached)
        ]
        rows.append((name, f"{final:.2f}", f"{seconds:.1f}", f"{shares[0]} ({', '.join(shares[1:])})"))
        print(rows[-1], flush=True)
    forms = {name: held_out(factors) for name, factors in closed_forms(experiment.geometry, TARGET).items()}
    rows += [(name, f"{value:.2f}", "", "") for name, value in forms.items()]
    print_table(
        ["Search", "Test perplexity", "Seconds in all", "Time to reach genetic's, as a share of its time"], rows
    )

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axis = figure.add_subplot(xscale="log", xlabel="Wall time, seconds", ylabel="Test perplexity of the best so far")
    for name, colour in zip(variants, ("#D55E00", "#0072B2", "#009E73"), strict=False):
        for index, curve in enumerate(curves[name]):
            axis.step(
                *zip(*curve, strict=True), ".-", where="post", color=colour, alpha=0.8, label=None if index else name
            )
    axis.set_title(f"A 2-layer Llama from {WINDOW} to {TARGET:,} tokens, three seeds")
    axis.xaxis.set_major_formatter("{x:g}")
    axis.legend(frameon=False)
    figure.savefig(args.work / "search-time.png", dpi=110)


def ranking(args: argparse.Namespace) -> None:
    experiment = Experiment(args.ckpt, args.books) if args.ckpt else small_llama(args)
    forms = closed_forms(experiment.geometry, experiment.target) | critical_family(
        experiment.geometry, experiment.target
    )
    # The unscaled model and PI are so much worse that any window ranks them right, which would flatter the result.
    shapes = [factors for name, factors in forms.items() if name not in ("unscaled", "PI")]
    candidates = [replace(factors, attention_scale=scale) for factors in shapes for scale in (1.1, 1.3)]

    def losses(windows: int, **settings: object) -> list[float]:
        fitness = Fitness(experiment.model, experiment.windows(SearchSettings.model_validate(settings), 0))
        return ScoreCache(fitness).losses(candidates, "fit", windows)

    true, rows = losses(args.windows, positions=1024), []
    for layout, chunks in (("even", 4), ("tail", 8)):
        for kind in ("plain", "weighted"):
            shape = {
                "window": kind,
                "skip_layout": layout,
                "skip_chunks": chunks,
                "skip_tokens": experiment.target // 4,
            }
            estimate = losses(3 * args.windows, positions=512, **shape)
            regret = np.exp(true[np.argmin(estimate)] - min(true)) - 1
            rows.append((f"{kind}, {layout}", f"{spearmanr(true, estimate)[0]:.2f}", f"{regret:.1%}"))
    print_table(
        ["Skip windows", f"Rank correlation, {len(candidates)} candidates", "Its pick over the true best"], rows
    )


def held_out(args: argparse.Namespace) -> None:
    experiment = Experiment(args.ckpt, args.books)
    forms = {
        name: factors
        for name, factors in closed_forms(experiment.geometry, experiment.target).items()
        if name in args.forms
    }
    scores = {}
    for name, factors in {"searched": experiment.checkpoint.manifest.factors, **dict(reversed(forms.items()))}.items():
        scores[name] = experiment.perplexity(factors, args.windows)
        print(name, scores[name], flush=True)
    print_table(
        ["Factors", "Perplexity", "Searched over it"],
        [(n, f"{p:.2f}", f"{scores['searched'] / p:.3f}") for n, p in scores.items()],
    )


def skips(args: argparse.Namespace) -> None:
    experiment, rows = Experiment(args.ckpt, args.books), []
    factors, recipe = experiment.checkpoint.manifest.factors, longctx.load_recipe("adopt")
    for kind in ("weighted", "plain", None):
        experiment.model = LanguageModel(experiment.checkpoint.weights(torch.float32))
        experiment.model.install(factors)
        if kind:  # one seed, so both see the same tokens at the same positions
            settings = recipe.extend.train.model_copy(update={"window": kind})
            mixture = Mixture(
                experiment.splits.train, experiment.prompter, settings, 0, experiment.geometry.window, experiment.target
            )
            train(experiment.model, mixture, settings)
        passkey, perplexity = (
            experiment.passkey(factors, args.trials, in_text=True),
            experiment.perplexity(factors, args.windows),
        )
        rows.append((f"{kind} skips" if kind else "none", passkey, f"{perplexity:.2f}"))
        print(rows[-1], flush=True)
    print_table(["Fine-tuning", f"Passkey in book text at {experiment.target:,}", "Perplexity"], rows)


def whole_job(args: argparse.Namespace) -> None:
    final = Experiment(args.ckpt, args.books)
    base = Experiment(Path(args.ckpt) / "pretrain", args.books, final.target)
    forms, gate = closed_forms(base.geometry, base.target), final.checkpoint.verdict.results[-1]
    perplexity = final.perplexity(final.checkpoint.manifest.factors, args.windows)
    rows = [("longctx", f"{perplexity:.2f}", f"{gate['correct']}/{gate['trials']}")]
    for name in ("YaRN", "unscaled"):
        perplexity = base.perplexity(forms[name], args.windows)
        rows.append((name, f"{perplexity:.2f}", base.passkey(forms[name], args.trials, in_text=False)))
        print(rows, flush=True)
    print_table(["Model", f"Perplexity at {final.target:,}", "Passkey"], rows)


if __name__ == "__main__":
    parts = {"small": small, "ranking": ranking, "held-out": held_out, "skips": skips, "whole-job": whole_job}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("books")
    parser.add_argument("--ckpt")
    parser.add_argument("--windows", type=int, default=6)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--forms", nargs="*", default=["unscaled", "PI", "NTK", "YaRN"])
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    arguments = parser.parse_args()
    print(hardware())
    parts[arguments.part](arguments)
