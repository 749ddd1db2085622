"""`longctx eval`: any suite, or perplexity, on any checkpoint."""

from pathlib import Path
from typing import Any

from longctx.api.opening import Lengths, open_at_lengths
from longctx.api.work_dir import saved_work, stop_if_asked
from longctx.config import recipes, tables
from longctx.config.recipes import Data, Overrides
from longctx.config.schema import Recipe
from longctx.config.sections.gate import GateSettings
from longctx.config.suites import load_suite
from longctx.data.splits import Splits
from longctx.errors import LongctxError
from longctx.evals import retrieval
from longctx.evals.model import EvalModel
from longctx.evals.perplexity import measure_perplexity, perplexity_windows
from longctx.evals.splicing import SplicingEvaluator
from longctx.examples.needles import Prompter
from longctx.plan import estimate
from longctx.plan.costs import Costs
from longctx.runtime import console


def evaluate_retrieval(
    ckpt: str | Path,
    suite: str | Path = "passkey",
    *,
    lengths: Lengths = (),
    trials: int | None = None,
    seed: int = 0,
    min_accuracy: float | None = None,
    data: Data = None,
    chat: bool = False,
    two_sets: bool = False,
    overrides: Overrides = (),
    whole_trials: bool = False,
    work_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Run a suite, by default at the base's window and the checkpoint's. With `data`, the haystack is real text.

    Long trials are spliced into one prefill, unless `whole_trials` is set. A `work_dir` lets that prefill resume.
    """
    wording = load_suite(str(suite))
    gate = tables.validate(GateSettings, {"trials": trials, "min_accuracy": min_accuracy}, "eval")
    tables.validate(Recipe, {"seed": seed}, "eval")
    recipe, checkpoint, exact = open_at_lengths(ckpt, data, overrides, lengths)
    haystack = max(Splits(recipe.data, checkpoint.tokenizer).for_evaluation(), key=len) if data is not None else None
    kind = retrieval.Evaluator if whole_trials else SplicingEvaluator
    evaluator = kind(Prompter(checkpoint.tokenizer, wording, chat), seed, haystack)
    planned, done = retrieval.plan_trials(wording, exact, trials), list[dict[str, Any]]()
    asked = {"suite": str(suite), "lengths": exact, "haystack": "filler" if haystack is None else "text"}
    gate = gate.model_copy(update=asked | {"whole_trials": whole_trials})
    estimate.check_evaluation(checkpoint.config, recipe.runtime, exact[-1], lambda costs: costs.suite(gate, exact[-1]))
    evaluator.prompt(planned[wording.control_trials])
    with saved_work(work_dir) as (_, prefills):
        model = EvalModel("model", checkpoint, recipe.runtime, prefills=prefills, two_sets=two_sets)
        evaluator.run_all(model.decoder(), planned, done, stop_if_asked)
    results, control = retrieval.tally(done)
    threshold = wording.min_accuracy if min_accuracy is None else min_accuracy
    failures = retrieval.failures(results, control, threshold)
    return {
        "checkpoint": checkpoint.source,
        "suite": wording.name,
        "suite_version": wording.version,
        "seed": seed,
        "haystack": gate.haystack,
        "results": results,
        "control": control,
        "effective_length": retrieval.effective_length(results),
        "min_accuracy": threshold,
        "passed": not failures,
        "failures": failures,
        "trained_on_retrieval": checkpoint.manifest.trained_on_retrieval,
        "trials": done,
    }


def evaluate_perplexity(
    ckpt: str | Path,
    data: Data,
    *,
    lengths: Lengths = (),
    stride: int | str | None = None,
    max_windows: int | None = None,
    positions: int | None = None,
    two_sets: bool = False,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Token-weighted perplexity on the test split of `data`, or on all of it."""
    for flag, value in (("--max-windows", max_windows), ("--positions", positions)):
        if value is not None and value < 1:
            raise LongctxError(f"{flag} must be at least 1, not {value}.")
    step = None if stride is None else recipes.count(stride, "--stride")
    recipe, checkpoint, exact = open_at_lengths(ckpt, data, overrides, lengths)
    splits = Splits(recipe.data, checkpoint.tokenizer)
    corpora = splits.for_evaluation()
    console.say(f"Scoring {' and '.join(corpus.name for corpus in corpora)}")
    if splits.scores_training_text(checkpoint.manifest.data):
        console.say("This source has no test split, so that includes text which the model was made with.")
    windows = {length: perplexity_windows(corpora, length, step, max_windows) for length in exact}

    def work(costs: Costs) -> float:
        return sum(costs.prompts(len(windows[length]), length, min(length, positions or length)) for length in exact)

    estimate.check_evaluation(checkpoint.config, recipe.runtime, exact[-1], work, decoding=False)
    model = checkpoint.load(recipe.runtime, two_sets)
    results = [measure_perplexity(model, windows[length], length, positions) for length in exact]
    return {"checkpoint": checkpoint.source, "text": [corpus.name for corpus in corpora], "results": results}
