"""A stage's gate. It loads the checkpoint back from disk and tests it at true length."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from longctx import files
from longctx.config import recipes, tables
from longctx.config.sections.gate import GateSettings
from longctx.config.sections.recover import RecoverSettings
from longctx.config.stage import PRETRAIN
from longctx.config.suites import Suite, load_suite
from longctx.data.questions import read_questions
from longctx.evals import drift, measurements, mixed, passes, retrieval
from longctx.evals.model import EvalContext, EvalModel
from longctx.evals.questions import QuestionSuite
from longctx.evals.result import Result
from longctx.evals.retrieval import Evaluator, Trial
from longctx.evals.splicing import SplicingEvaluator
from longctx.phases.base import Base
from longctx.phases.context import StageContext
from longctx.runtime import console, devices, processes
from longctx.store.folder import STATE, read_search
from longctx.store.result_cache import ResultCache
from longctx.store.verdict import Verdict

Extra = Callable[[ResultCache], Result]
"""A stage's own measurement. Its costly parts go through the cache, so that a stopped gate keeps them."""


def suite_trials(ctx: StageContext, settings: GateSettings, window: int) -> tuple[Evaluator, list[Trial]]:
    prompter = ctx.prompter(settings)
    kind = Evaluator if settings.whole_trials else SplicingEvaluator
    evaluator = kind(prompter, ctx.recipe.seed, ctx.splits.test if settings.haystack == "text" else None)
    trials = retrieval.gate_trials(prompter.suite, settings, window)
    evaluator.prompt(trials[0])  # the shortest: raises if the wording does not fit
    return evaluator, trials


def check(ctx: StageContext, base: Base, window: int) -> None:
    settings = ctx.settings.gate
    suite_trials(ctx, settings, window)
    if settings.recall.enabled or settings.far_loss.enabled:
        facts = passes.fact_count(ctx.tokenizer, settings.recall.facts, base.window)
        for length in (base.window, window):
            passes.recall_document(ctx.tokenizer, ctx.splits.test, length, ctx.recipe.seed, 0, facts)
    if settings.questions.enabled:
        QuestionSuite(read_questions(settings.questions.file), ctx.tokenizer, settings.questions, window)
    if settings.drift.enabled:
        for corpus in drift.kinds(ctx.splits.test, ctx.tokenizer).values():
            corpus.require(min(settings.drift.length, base.window), "a drift window")


def _base_verdict(ctx: StageContext) -> Verdict | None:
    found = Verdict.read(ctx.folder.parent / PRETRAIN.name) if ctx.stage != PRETRAIN else None
    return None if found and found.deferred else found


def _weakenings(settings: Any, suite: Suite, results: list[dict[str, Any]], min_accuracy: float) -> list[str]:
    """Each way in which this gate asks less than the standard one, whether the recipe or a suite's file set it."""
    standard = load_suite(suite.name if suite.name in tables.bundled_names("eval") else "passkey")
    found = [f"an accuracy of {min_accuracy:g}, not {standard.min_accuracy:g}"] * (min_accuracy < standard.min_accuracy)
    for row in results:
        if row["trials"] < (usual := standard.trials_at(row["length"])):
            found.append(f"{row['trials']} of {usual} trials at {row['length']:,}")
    if suite.depths[0] > standard.depths[0] or suite.depths[1] < standard.depths[1]:
        found.append(f"depths of {suite.depths[0]:g} to {suite.depths[1]:g} only")
    sizes = ("digits", "keys", "values", "queries", "spare_tokens", "control_trials")
    found += [f"{key} = {getattr(suite, key)}" for key in sizes if getattr(suite, key) < getattr(standard, key)]
    if isinstance(settings, RecoverSettings) and settings.train.objective == "distil":
        usual_tests = measurements.enabled(recipes.load_recipe("distil").recover.gate)
        found += [f"gate.{name}.enabled = false" for name in usual_tests if not getattr(settings.gate, name).enabled]
    prefixes = tuple(f"gate.{name}." for name in measurements.enabled(settings.gate))
    defaults = tables.flatten(type(settings)().model_dump())
    for key, value in tables.flatten(settings.model_dump()).items():
        is_ceiling = key.rpartition(".")[2].startswith(("max_", "margin"))
        if key.startswith((*prefixes, "max_", "perplexity_")) and type(value) in (int, float):
            replaced = key == "perplexity_windows" and settings.gate.drift.enabled
            if not replaced and (value > defaults[key] if is_ceiling else value < defaults[key]):
                found.append(f"{key} = {value:g}, not {defaults[key]:g}")
    return found


def _notes(ctx: StageContext, suite: Suite, results: list[dict[str, Any]], min_accuracy: float) -> list[str]:
    notes = []
    if effective := retrieval.effective_length(results):
        notes.append(f"The effective length of {ctx.stage} on {suite.name} is {effective:,} tokens.")
    if ctx.checkpoint.manifest.trained_on_retrieval:
        notes.append("The model was trained on retrieval examples in this wording, with other keys and text.")
    if ctx.settings.train.objective == "distil" and ctx.settings.train.distil.drills:
        notes.append("The model was trained on recall drills, in wordings that no gate uses.")
    if ctx.recipe.runtime.frozen_weights == "4bit":
        notes.append("The gates ran on 4-bit weights. The checkpoint and its exports hold the base's own precision.")
    if (precision := devices.chosen_precision(ctx.recipe.runtime)) != "fp32":
        notes.append(f"The gate of {ctx.stage} ran with runtime.precision={precision}.")
    if weakenings := _weakenings(ctx.settings, suite, results, min_accuracy):
        notes.append(f"The gate of {ctx.stage} was weaker than the standard: {'; '.join(weakenings)}.")
    base = _base_verdict(ctx)
    if base and base.failures and any(row["accuracy"] < min_accuracy for row in results):
        notes.append(f"The base itself fails in its own window ({base.summary()}), before any extension.")
    return notes


def _measured(
    model: EvalModel, shared: EvalContext, settings: GateSettings, known: Mapping[str, Result]
) -> list[Result]:
    return [
        known.get(name) or measurements.MEASUREMENTS[name](model, shared, settings, model.window)
        for name in measurements.enabled(settings)
    ]


def _with_base(ctx: StageContext, suite: Suite, results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    base = _base_verdict(ctx)
    return [row | {"base": base.results[-1]} for row in results] if base and base.suite == suite.name else results


def _recorded(ctx: StageContext, verdict: Verdict) -> Verdict:
    peak = devices.usage()["peak_memory_gib"]
    verdict = replace(verdict, seconds=round(ctx.seconds, 1), peak_memory_gib=peak, finished=time.time())
    processes.on_main(lambda: verdict.write(ctx.folder))
    return verdict


def gate(
    ctx: StageContext, *, gated: bool = True, trained_on: str | None = None, extras: Sequence[Extra] = ()
) -> Verdict:
    """Run the suite, and any other measurements that the stage's `gate` table turns on."""
    checkpoint, settings = ctx.checkpoint, ctx.settings.gate
    window = checkpoint.manifest.window
    evaluator, trials = suite_trials(ctx, settings, window)
    suite = evaluator.prompter.suite
    min_accuracy = suite.min_accuracy if settings.min_accuracy is None else settings.min_accuracy
    searched = read_search(ctx.folder)
    windows = {"search": searched and searched["windows"]["fit"], "train": trained_on}
    unmeasured = Verdict(
        stage=ctx.stage.name,
        checkpoint_digest=checkpoint.digest,
        window=window,
        suite=suite.name,
        suite_version=suite.version,
        haystack=settings.haystack,
        min_accuracy=min_accuracy,
        results=[],
        control={"trials": 0, "correct": 0},
        trials=[],
        failures=["it was deferred, so nothing was measured"],
        gated=gated,
        windows={phase: kind for phase, kind in windows.items() if kind},
    )
    if settings.deferred:
        return _recorded(ctx, replace(unmeasured, accepted=True))
    tests = ", ".join([suite.name, *measurements.enabled(settings)])
    console.say(f"{ctx.label}: {'gate' if gated else 'measuring'}, {tests} at a true {window:,}")
    prefills = ctx.folder / STATE / "prefills"
    model = EvalModel(ctx.label, checkpoint, ctx.recipe.runtime, prefills=prefills)
    with ctx.snapshots("gate").resumed() as snapshots:
        progress = snapshots.progress
        if progress.state.get("checkpoint") != checkpoint.digest:  # trials of other weights prove nothing
            progress.state = {"checkpoint": checkpoint.digest, "trials": []}
        done = progress.state["trials"]

        def after_round() -> None:
            progress.step += 1
            snapshots.safe_point()

        cache = ResultCache(ctx.folder.parent, after_round)
        others = [measure(cache) for measure in extras]
        long_trials = []
        if measurements.enabled(settings):
            shared = EvalContext(
                EvalModel("base", ctx.base, ctx.recipe.runtime), ctx.splits.test, ctx.recipe.seed, cache
            )
            mixing = mixed.for_gate(model, shared, settings, window)
            others += _measured(model, shared, settings, mixing.results if mixing else {})
            long_trials = mixing.trials if mixing else []
        apart = len(trials) - len(long_trials)
        evaluator.run_all(model.decoder(), trials[:apart], done, after_round)
        done = [*done[:apart], *long_trials]
        snapshots.save()
    processes.on_main(lambda: files.remove(prefills))
    results, control = retrieval.tally(done)
    ctx.metrics.rewind("gate", -1)
    for row in results:
        ctx.metrics.log("gate", row["length"], {"accuracy": row["accuracy"]})
    failures = retrieval.failures(results, control, min_accuracy)
    verdict = replace(
        unmeasured,
        haystack="mixed" if long_trials else settings.haystack,
        results=_with_base(ctx, suite, results),
        control=control,
        trials=done,
        failures=[*failures, *(failure for result in others for failure in result.failures)],
        notes=[*_notes(ctx, suite, results, min_accuracy), *(note for result in others for note in result.notes)],
        windows=unmeasured.windows | {"gate": "full"},
        perplexity=next((each.results[0] for each in others if each.name == "recovery"), {}),
        measurements=[asdict(result) for result in others],
    )
    return _recorded(ctx, verdict)
